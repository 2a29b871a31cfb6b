"""SGLang's other features beside quantized layers, through its runner."""

import re
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.model_loader.loader import ShardedStateLoader

from mxfp8_plugin.integration.layers.method import quantized_layers
from support import zoo
from support.additions import add_adapter
from support.host_kernels import Unpinned
from support.layers import differences, load, loaded_model, update
from support.models import convert
from support.runner import error, reference_logprobs, running, served_logprobs
from support.updates import tensors_of
from support.zoo import TOLERANCE

try:
    from sglang.srt.layers import offloader
except ImportError:  # before 1.0.1
    from sglang.srt.utils import offloader

MXFP8 = {"quantization": "mxfp8", "dtype": "float32"}
LORA = {"enable_lora": True, "max_lora_rank": 16, "lora_backend": "torch_native"}
SHARD = "model-rank-0-part-0.safetensors"
O_PROJ = "model.layers.0.self_attn.o_proj.weight"
pytestmark = pytest.mark.usefixtures("weight_only")


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    model = zoo.build("qwen3_moe")
    return SimpleNamespace(
        model=model,
        path=zoo.save(model, "qwen3_moe", tmp_path_factory.mktemp("moe")),
        want=reference_logprobs(zoo.rounded(model)),
    )


def test_an_fp8_kv_cache_rounds_keys_and_values_and_nothing_else(moe):
    def attend(q, k, v, *args, attend=F.scaled_dot_product_attention, **kwargs):
        return attend(q, *(t.to(torch.float8_e4m3fn).float() for t in (k, v)), *args, **kwargs)

    with mock.patch.object(F, "scaled_dot_product_attention", attend):
        want = reference_logprobs(zoo.rounded(moe.model))
    with running(moe.path, kv_cache_dtype="fp8_e4m3", **MXFP8) as runner:
        assert runner.kv_cache_dtype == torch.float8_e4m3fn
        got = served_logprobs(runner)
    # The median, because a last bit can tip a key's rounding.
    assert (got - want).abs().amax(-1).median() < TOLERANCE
    assert (got - moe.want).abs().amax(-1).median() > 100 * TOLERANCE


def test_offloaded_layers_compute_with_the_tensors_that_are_swapped_in(moe, monkeypatch):
    """SGLang's offloader, told that the CPU is an accelerator. What it leaves behind is spoiled."""

    def fetch(module, device, fetch=offloader._get_offloaded_device_state):
        return {name: tensor.clone() for name, tensor in fetch(module, device).items()}

    def call(module, state, call=offloader.functional_call, **arguments):
        packed = {n: p.data for n, p in module.named_parameters() if "mxfp8_packed" in vars(p)}
        for tensor in packed.values():
            tensor.view(torch.uint8).fill_(0xFF)
        result = call(module, state, **arguments)
        for name, tensor in packed.items():
            tensor.copy_(state[name])
        swapped.extend(packed)
        return result

    swapped = []
    elsewhere = SimpleNamespace(**{**vars(torch), "device": lambda _: "no device"})
    monkeypatch.setattr(offloader, "torch", elsewhere)
    monkeypatch.setattr(offloader, "_get_offloaded_device_state", fetch)
    monkeypatch.setattr(offloader, "functional_call", call)
    monkeypatch.setattr(offloader, "_instance", offloader._instance)
    with running(moe.path, cpu_offload_gb=1, **MXFP8) as runner:
        assert error(served_logprobs(runner), moe.want) < TOLERANCE
        assert differences(runner.model, moe.path) is None
    assert {"mlp.experts.w2_weight_mxfp8", "self_attn.o_proj.weight"} <= set(swapped)


@pytest.mark.parametrize(("name", "serialized"), [("qwen2", False), ("qwen3_moe", True)])
def test_lora_adds_to_the_quantized_base_of_the_requests_that_ask(tmp_path, name, serialized):
    model = zoo.build(name)
    path, base = zoo.save(model, name, tmp_path / "bf16"), zoo.rounded(model)
    path = convert(path, tmp_path / "mxfp8") if serialized else path
    targets = ("q_proj", "k_proj", "v_proj", "o_proj")
    targets += ("gate_proj", "up_proj", "down_proj") * (name == "qwen2")
    adapted = reference_logprobs(add_adapter(base, tmp_path / "adapter", targets))
    paths = [LoRARef(lora_name="a", lora_path=str(tmp_path / "adapter"), pinned=False)]
    with (
        Unpinned(),
        running(
            path, lora_paths=paths, lora_target_modules=set(targets), **LORA, **MXFP8
        ) as runner,
    ):
        (adapter,) = runner.lora_manager.loras
        got = served_logprobs(runner, adapters=[adapter, None] * 4)
    assert error(got[::2], adapted[::2]) < TOLERANCE
    assert error(got[1::2], reference_logprobs(base)[1::2]) < TOLERANCE
    assert error(got[1::2], adapted[1::2]) > 1000 * TOLERANCE


def test_an_update_reaches_layers_that_lora_wraps(moe, tmp_path):
    other = zoo.save(zoo.build("qwen3_moe", seed=1), "qwen3_moe", tmp_path)
    targets = ["qkv_proj", "o_proj"]
    with Unpinned(), running(other, lora_target_modules=targets, **LORA, **MXFP8) as runner:
        with pytest.raises(ValueError, match="reads it directly"):
            runner.model.model.layers[0].self_attn.o_proj.weight.float()
        update(runner.model, tensors_of(moe.path))
        assert error(served_logprobs(runner), moe.want) < TOLERANCE


def test_a_separate_draft_is_quantized_with_its_target_unless_told_not_to(tmp_path):
    path = zoo.save(zoo.build("llama"), "llama", tmp_path)
    assert len(load(path, draft=True, quantization="mxfp8")[1]) == 8
    flags = {"quantization": "mxfp8", "speculative_draft_model_quantization": "unquant"}
    assert not load(path, draft=True, **flags)[1]


def sharded(source, folder, **flags):
    folder.mkdir()
    (folder / "config.json").write_text((source / "config.json").read_text())
    with loaded_model(source, **flags) as model:
        ShardedStateLoader.save_model(model, str(folder))
    return folder


def test_sharded_state_outlives_the_compute_mode(moe, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("MXFP8_COMPUTE", "folded")
        folder = sharded(convert(moe.path, tmp_path / "mxfp8"), tmp_path / "state")
        folded = load(moe.path, quantization="mxfp8")[0]
        again = load(folder, load_format="sharded_state")[0]
    assert all(torch.equal(again[name], folded[name]) for name in folded)
    with running(folder, load_format="sharded_state", dtype="float32") as runner:
        assert error(served_logprobs(runner), moe.want) < TOLERANCE


def test_unquantized_sharded_state_is_quantized_as_it_loads(moe, tmp_path):
    folder = sharded(moe.path, tmp_path / "state")
    with running(folder, load_format="sharded_state", **MXFP8) as runner:
        assert error(served_logprobs(runner), moe.want) < TOLERANCE
        assert differences(runner.model, moe.path) is None


def test_sharded_state_keeps_its_unquantized_layers_so(moe, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("MXFP8_IGNORE", "layers.1")
        folder = sharded(moe.path, tmp_path / "state", quantization="mxfp8")
    with running(folder, load_format="sharded_state", **MXFP8) as runner:
        assert len(list(quantized_layers(runner.model))) == 3
        want = reference_logprobs(zoo.rounded(moe.model, kept=r"layers\.1\."))
        assert error(served_logprobs(runner), want) < TOLERANCE


SCALES, NORM = f"{O_PROJ}_scale_inv", "model.norm.weight"
BAD_STATE = {
    f"{O_PROJ} is FP8, but its scales are missing": lambda t: t.pop(SCALES),
    f"{SCALES} has shape [128, 2]": lambda t: t.update({SCALES: t[SCALES][:, :2].clone()}),
    f"{SCALES} holds NaN": lambda t: t[SCALES].fill_(255),
    f"{NORM} is [64], but this rank needs [128]": lambda t: t.update({NORM: t[NORM][:64]}),
    f"{NORM} holds NaN": lambda t: t[NORM].fill_(torch.nan),
    f"lacks {NORM}": lambda t: t.pop(NORM),
    "model.extra is no parameter": lambda t: t.update({"model.extra": torch.ones(1)}),
}


@pytest.mark.parametrize("message", BAD_STATE)
def test_bad_sharded_state_is_refused_by_name(moe, tmp_path, message):
    folder = sharded(moe.path, tmp_path / "state", quantization="mxfp8")
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / SHARD).items()}
    BAD_STATE[message](tensors)
    save_file(tensors, folder / SHARD)
    with pytest.raises(ValueError, match=re.escape(message)):
        load(folder, load_format="sharded_state", quantization="mxfp8")


def test_a_folder_without_sharded_state_is_named(moe):
    with pytest.raises(ValueError, match=f"{moe.path} has no sharded state named model-rank-0"):
        load(moe.path, load_format="sharded_state", quantization="mxfp8")
