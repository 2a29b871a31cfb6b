import pytest
import torch

from mxfp8_kernels.core import device
from mxfp8_plugin.integration import compat
from support.layers import on_rank, resolved_arguments


def resolved(model, **flags):
    return compat.get("resolving_view")(resolved_arguments(model, **flags))


@pytest.mark.parametrize("backend", ["auto", "triton", "cutlass", "deep_gemm", "marlin"])
def test_the_moe_backend_stays_as_typed(model, backend):
    flags = resolved(model, quantization="mxfp8", moe_runner_backend=backend, tp_size=2, ep_size=2)
    assert flags.moe_runner_backend == backend


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"moe_runner_backend": "aiter"}, "--moe-runner-backend aiter .* deep_gemm, marlin"),
        ({"fp8_gemm_runner_backend": "aiter"}, "--fp8-gemm-backend aiter .* auto, triton, cutlass"),
        ({"moe_a2a_backend": "mooncake"}, "--moe-a2a-backend mooncake"),
        ({"speculative_moe_a2a_backend": "deepep_v2"}, "--speculative-moe-a2a-backend deepep_v2"),
        (
            {"enable_deterministic_inference": True, "moe_runner_backend": "cutlass"},
            "cutlass .* --enable-deterministic-inference",
        ),
        ({"enable_paged_experts": True}, "--enable-paged-experts"),
        ({"load_format": "presharded"}, "--load-format presharded .* sharded_state"),
        ({"load_format": "flash_rl"}, "--load-format flash_rl"),
        ({"speculative_draft_load_format": "layered"}, "--speculative-draft-load-format layered"),
        ({"offload_group_size": 2, "offload_mode": "meta"}, "--offload-mode meta .* use cpu"),
    ],
)
def test_flags_that_cannot_be_honoured(model, flags, message):
    with pytest.raises(ValueError, match=message):
        resolved(model, quantization="mxfp8", **flags)


def test_other_launches_keep_sglangs_rules_and_ignore_our_settings(model, monkeypatch):
    monkeypatch.setenv("MXFP8_COMPUTE", "nonsense")
    assert resolved(model, moe_runner_backend="marlin").moe_runner_backend == "marlin"
    with pytest.raises(AssertionError, match="ep_size == 1"):
        resolved(model, quantization="fp8", moe_runner_backend="cutlass", tp_size=2, ep_size=2)
    with pytest.raises(ValueError, match="MXFP8_COMPUTE"):
        resolved(model, quantization="mxfp8")


@pytest.mark.parametrize(
    ("sm", "dtype", "message"),
    [
        (75, torch.float16, "SM75.*SM80"),
        (89, torch.float16, "Hopper"),
        (90, torch.float32, "--dtype"),
    ],
)
def test_the_gpu_is_checked_before_loading(model, monkeypatch, sm, dtype, message):
    monkeypatch.setattr(device, "describe", lambda _: device.Device("cuda", "a GPU", sm))
    with (
        on_rank(model, moe_runner_backend="cutlass") as config,
        pytest.raises(ValueError, match=message),
    ):
        config.state.check_device(dtype)
