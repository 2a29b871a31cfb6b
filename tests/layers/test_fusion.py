"""Whole models, fused and unfused, through their own forward code, against transformers.

Attention is replaced here, which makes the code unknown. test_families.py runs known code.
"""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from sglang.srt.layers.activation import SiluAndMul
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.models import qwen3, qwen3_moe
from transformers import AutoModelForCausalLM

from mxfp8_kernels.backends.reference import ReferenceDense, ReferenceQuantizer
from mxfp8_plugin.integration.fusion import gate, models
from support.layers import loaded_model
from support.models import architecture_checkpoint

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64}
# Each one's sizes, and per layer how many norms and gates are fused.
MODELS = {
    "llama": ({}, 2, 1),
    "mistral": ({}, 2, 1),
    "qwen2": ({}, 2, 1),
    "qwen3": ({}, 2, 1),
    "mixtral": ({"num_local_experts": 2}, 2, 0),
    "qwen2_moe": ({**EXPERTS, "shared_expert_intermediate_size": 96}, 2, 1),
    "qwen3_moe": (EXPERTS, 2, 0),
    "phi3": ({}, 0, 0),
}
TOKENS = torch.randint(3, 256, (96,), generator=torch.Generator().manual_seed(0))


def attend(layer, q, k, v, *args, positions=None, **kwargs):
    if positions is not None:  # SGLang 1.0.1 leaves RoPE to attention in some models
        q, k = layer.rotary_emb(positions, q, k)
    heads = (t.reshape(len(t), -1, layer.head_dim).transpose(0, 1)[None].float() for t in (q, k, v))
    out = F.scaled_dot_product_attention(
        *heads, is_causal=True, scale=layer.scaling, enable_gqa=True
    )
    return out[0].transpose(0, 1).flatten(1).to(q.dtype)


def add_shared(x, weight, shared, out):
    """SGLang has this as a Triton kernel only."""
    out += (x @ weight).sigmoid()[:, None] * shared


@pytest.fixture
def calls(monkeypatch):
    counts = SimpleNamespace(normalized=0, gemm_gated=0)

    def counted(name, original):
        def method(*args):
            setattr(counts, name, getattr(counts, name) + 1)
            return original(*args)

        return method

    for part, name in ((ReferenceQuantizer, "normalized"), (ReferenceDense, "gemm_gated")):
        monkeypatch.setattr(part, name, counted(name, getattr(part, name)))
    monkeypatch.setattr(RadixAttention, "forward", attend)
    monkeypatch.setattr(
        "sglang.srt.models.qwen3_moe.enable_fused_set_kv_buffer", lambda _: False, raising=False
    )
    monkeypatch.setattr("sglang.srt.models.qwen2_moe.fused_gate_sigmoid_mul_add", add_shared)
    monkeypatch.setenv("MXFP8_COMPUTE", "folded")
    return counts


def hidden_states(path, **flags):
    with loaded_model(path, quantization="mxfp8", **flags) as model, torch.no_grad():
        batch = ForwardBatch(
            forward_mode=ForwardMode.EXTEND,
            batch_size=1,
            input_ids=TOKENS,
            req_pool_indices=torch.tensor([0]),
            seq_lens=torch.tensor([len(TOKENS)]),
            out_cache_loc=torch.arange(len(TOKENS)),
            seq_lens_sum=len(TOKENS),
        )
        return model.model(TOKENS, torch.arange(len(TOKENS)), batch).float()


def checkpoint(folder, kind):
    """With norms that differ from each other, so that a wrong pairing shows."""
    path = architecture_checkpoint(folder, kind, {**MODELS[kind][0], "initializer_range": 0.08})
    model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if "norm" in name or name.endswith("bias"):
            parameter.data += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(folder / "varied")
    with torch.no_grad():
        return folder / "varied", model.float().model(TOKENS[None]).last_hidden_state[0]


def distance(got, want):
    return ((got - want).norm() / want.norm()).item()


@pytest.mark.parametrize("kind", MODELS)
def test_fused_and_unfused_are_equally_near(tmp_path, calls, monkeypatch, kind):
    (path, want), (_, norms, gates) = checkpoint(tmp_path, kind), MODELS[kind]
    fused = distance(hidden_states(path), want)
    assert (calls.normalized, calls.gemm_gated) == (2 * norms, 2 * gates)
    monkeypatch.setenv("MXFP8_FUSE", "0")
    unfused = distance(hidden_states(path), want)
    assert calls.normalized == 2 * norms
    assert fused == pytest.approx(unfused, rel=0.1) and unfused < 0.15


@pytest.mark.parametrize(
    ("ignore", "norms", "gates"),
    [("layers.0.self_attn", 3, 2), ("gate_up_proj", 2, 0), ("layers.1.mlp.down_proj", 4, 1)],
)
def test_only_quantized_layers_are_paired(tmp_path, calls, monkeypatch, ignore, norms, gates):
    monkeypatch.setenv("MXFP8_IGNORE", ignore)
    path, want = checkpoint(tmp_path, "qwen3")
    assert distance(hidden_states(path), want) < 0.15
    assert (calls.normalized, calls.gemm_gated) == (norms, gates)


def test_a_feature_that_reads_between_the_layers_turns_fusion_off(tmp_path, calls, caplog):
    with caplog.at_level("INFO"):
        hidden_states(
            checkpoint(tmp_path, "qwen3")[0], debug_tensor_dump_output_folder=str(tmp_path)
        )
    assert calls.normalized == 0
    assert "quantizers unfused with --debug-tensor-dump-output-folder" in caplog.text


@pytest.mark.parametrize("kind", [kind for kind in MODELS if kind != "phi3"])
def test_unknown_code_that_passes_the_check_is_fused(tmp_path, calls, monkeypatch, kind):
    path, _ = checkpoint(tmp_path, kind)
    with monkeypatch.context() as patch:
        patch.setattr(gate, "_is_known", lambda *_: True)
        patch.setattr(models, "has_plain_rope", lambda _: False)  # which only known code gets
        known = hidden_states(path)
    assert torch.equal(hidden_states(path), known)
    assert calls.normalized == 2 * 2 * MODELS[kind][1]


def edit(monkeypatch, owner, change):
    """Make `owner.forward` call `change(forward, self, hidden_states)`."""
    original = owner.forward

    def forward(self, *args, **kwargs):
        if "hidden_states" in kwargs:
            x = kwargs.pop("hidden_states")
            return change(lambda x: original(self, *args, hidden_states=x, **kwargs), self, x)
        return change(lambda x: original(self, x, *args[1:], **kwargs), self, args[0])

    monkeypatch.setattr(owner, "forward", forward)


def halve_before_the_experts(forward, block, x):
    return forward(x.mul_(0.5))


def halve_past_torch(forward, block, x):
    """As a custom kernel would, without raising the tensor's version."""
    x.data.mul_(0.5)
    return forward(x)


def halve_only_tensors(forward, mlp, x):
    return forward(x / 2 if isinstance(x, torch.Tensor) else x)


@pytest.mark.parametrize(
    ("kind", "owner", "change", "unfused", "norms"),
    [
        ("qwen3", qwen3.Qwen3Attention, lambda f, _, x: f(x) + x, "the norm before attention", 2),
        ("qwen3", qwen3.Qwen3MLP, halve_only_tensors, "the norm before the MLP", 2),
        ("qwen3", SiluAndMul, lambda f, _, x: f(x).clamp(max=0.1), "the activation epilogue", 4),
        *(
            ("qwen3_moe", qwen3_moe.Qwen3MoeSparseMoeBlock, edit, "the norm before the experts", 2)
            for edit in (halve_before_the_experts, halve_past_torch)
        ),
    ],
)
def test_edited_code_loses_that_fusion_alone_and_stays_right(
    tmp_path, calls, monkeypatch, caplog, kind, owner, change, unfused, norms
):
    path, _ = checkpoint(tmp_path, kind)
    edit(monkeypatch, owner, change)
    with caplog.at_level("INFO"):
        got = hidden_states(path)
    assert f"quantizers fused, except RoPE and the KV store, {unfused}\n" in caplog.text
    assert calls.normalized == norms
    monkeypatch.setenv("MXFP8_COMPUTE", "weight-only")
    want = hidden_states(path)
    monkeypatch.setenv("MXFP8_COMPUTE", "folded")
    monkeypatch.setenv("MXFP8_FUSE", "0")
    assert distance(got, want) == pytest.approx(distance(hidden_states(path), want), rel=0.15)


def test_code_that_cannot_be_checked_is_not_fused(tmp_path, calls, monkeypatch, caplog):
    edit(monkeypatch, qwen3.Qwen3MLP, lambda f, _, x: f(x) if len(x) == len(TOKENS) else 1 / 0)
    hidden_states(checkpoint(tmp_path, "qwen3")[0])
    assert (calls.normalized, calls.gemm_gated) == (0, 0)
    assert "the model cannot be run alone: ZeroDivisionError" in caplog.text
