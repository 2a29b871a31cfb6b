"""`fake_quantize` against a straight-through reference. tests/layers compares it with a server."""

import copy
import gc
import re
import weakref
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from accelerate.hooks import ModelHook, add_hook_to_module
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils.parametrize import register_parametrization

from mxfp8_kernels.formats import COMPUTE_MODES
from mxfp8_kernels.ops import training
from mxfp8_plugin.trainer import fake_quantize, fake_quantize_weight, projection, quantize_weights
from support import more_models, straight_through, zoo
from support.models import SIZES
from support.targets import DEVICE

IDS = torch.randint(3, 250, (2, 12), generator=torch.Generator().manual_seed(0)).to(DEVICE)


def build(name="qwen2_moe", **sizes):
    return zoo.build(name, **sizes).to(DEVICE)


@torch.no_grad()
def logits(model):
    return model(IDS).logits


def gradients(model):
    model.zero_grad()
    loss = model(IDS, labels=IDS, use_cache=False).loss
    loss.backward()
    return {"loss": loss} | {n: p.grad for n, p in model.named_parameters() if p.grad is not None}


def assert_near(got, want, bound=1e-5):
    assert got.keys() == want.keys()
    for name in want:
        assert (got[name] - want[name]).norm() <= bound * want[name].norm() + 1e-7, name


@pytest.mark.parametrize("compute", COMPUTE_MODES)
@pytest.mark.parametrize("name", ["qwen3", "qwen2_moe", "deepseek_v3", "gpt_oss", "nemotron_h"])
def test_loss_and_gradients_equal_the_reference(name, compute):
    model, kept = build(name), "self_attn" if name == "gpt_oss" else "kv_b_proj"
    plain = gradients(model)["loss"]
    want = gradients(straight_through.prepared(copy.deepcopy(model), compute, kept))
    fake_quantize(model, compute=compute)
    assert_near(gradients(model), want)
    assert abs(plain - want["loss"]) > 1e-4


def test_llama_4s_experts_equal_the_reference():
    model = more_models.build("llama4").language_model.to(DEVICE)
    want = gradients(zoo.rounded(model))
    fake_quantize(model, compute="weight-only")
    assert_near(gradients(model), want)


def test_an_expert_without_tokens_gets_a_zero_gradient():
    model = build()
    fake_quantize(model)
    experts, x = model.model.layers[0].mlp.experts, torch.randn(3, 128, device=DEVICE)
    experts(x, torch.tensor([[0, 2]] * 3, device=DEVICE), x[:, :2]).sum().backward()
    for stack in (experts.gate_up_proj, experts.down_proj):
        assert stack.grad.flatten(1).any(1).tolist() == [True, False, True, False]


def test_the_model_keeps_its_parameters_and_remove_undoes_it():
    model = build()
    before, plain, parameters = (
        copy.deepcopy(model.state_dict()),
        logits(model),
        [*model.parameters()],
    )
    handle = fake_quantize(model)
    assert not torch.equal(logits(model), plain)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    with pytest.raises(ValueError, match="q_proj is fake-quantized already"):
        fake_quantize(model)
    handle.remove()
    assert torch.equal(logits(model), plain)
    fake_quantize(model)
    handle.remove()
    assert not torch.equal(logits(model), plain)


def test_it_rounds_the_weights_that_quantize_weights_sends_quantized():
    model = build("deepseek_v3")
    sent = dict(quantize_weights(model.named_parameters(), config=model.config, ignore="o_proj"))
    fake_quantize(model, ignore="o_proj")
    replaced = {name for name, module in model.named_modules() if "forward" in vars(module)}
    assert replaced == {name.rpartition(".")[0] for name in sent if name.endswith("_scale_inv")}


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_changes_nothing(reentrant):
    model = build().train()
    fake_quantize(model)
    want = gradients(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_near(gradients(model), want)


def test_autocast_rounds_the_16_bit_weights_and_activations():
    model = build("qwen3")
    layer, x = model.model.layers[0].self_attn.q_proj, torch.randn(40, 128, device=DEVICE)
    layer.weight.data.normal_()  # values that bfloat16 lacks
    fake_quantize(model)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        got = layer(x)
        want = straight_through.linear(x.bfloat16(), layer.weight.bfloat16(), layer.bias, "folded")
    assert got.dtype == torch.bfloat16
    if training.has_folded_gemm(got):  # FP8 tensor cores accumulate in fewer bits
        assert_near({"y": got.float()}, {"y": want.float()}, 5e-3)
    else:
        assert torch.equal(got, want)
    got, want = (torch.autograd.grad(y.sum(), layer.weight)[0] for y in (got, want))
    assert got.dtype == torch.float32
    assert_near({"weight": got}, {"weight": want})


def test_under_autocast_a_tiny_update_does_not_break_the_ties_of_bf16_weights():
    fake_quantize(model := build("qwen3"))
    layer, x = model.model.layers[0].self_attn.q_proj, torch.randn(40, 128, device=DEVICE)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        before = layer(x)
        layer.weight.data.mul_(1 + 1e-5)
        assert torch.equal(layer(x), before)


def test_experts_train_under_autocast():
    model = build("gpt_oss")
    fake_quantize(model, compute="weight-only")
    experts, x = model.model.layers[0].mlp.experts, torch.randn(64, 128, device=DEVICE) / 8
    weights, ids = torch.rand(64, 4, device=DEVICE).topk(2)

    def run(enabled):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled):
            y = experts(x, ids, weights)
        return dict(enumerate([y, *torch.autograd.grad(y.square().sum(), [*experts.parameters()])]))

    low, full = run(True), run(False)
    assert_near(low, full, 2e-2)
    assert not torch.equal(low[0], full[0])


@pytest.mark.parametrize("cached", [False, True])
def test_torch_compile_changes_nothing(cached):
    model = build(num_hidden_layers=1)
    want = gradients(straight_through.prepared(copy.deepcopy(model), "folded"))
    handle = fake_quantize(model)
    torch.compiler.reset()
    model.model.layers[0].mlp.compile(backend="aot_eager")
    with handle.cached() if cached else nullcontext():
        assert_near(gradients(model), want)


def test_a_model_that_was_made_for_inference_can_be_cached():
    with torch.inference_mode():
        handle = fake_quantize(model := build())
        want = logits(model)
        with handle.cached():
            assert torch.equal(logits(model), want)


def test_the_backward_pass_keeps_no_rounded_weight():
    model, rounded = build(), []

    def record(*arguments, original=projection.rounded_weight):
        rounded.append(weakref.ref(result := original(*arguments)))
        return result

    handle = fake_quantize(model)
    with mock.patch.object(projection, "rounded_weight", record):
        losses = [model(IDS, labels=IDS).loss]
        with handle.cached():
            losses.append(model(IDS, labels=IDS).loss)
            losses[1].backward()
    gc.collect()
    assert rounded and not any(weight() is not None for weight in rounded)


def test_a_write_through_data_shows_at_once():
    model, other = build(), zoo.build("qwen2_moe", seed=1).to(DEVICE)
    fake_quantize(other)
    with fake_quantize(model).cached():
        logits(model)
    for ours, theirs in zip(model.parameters(), other.parameters(), strict=True):
        ours.data.copy_(theirs)
    assert torch.equal(logits(model), logits(other))


def test_cached_rounds_each_weight_once_per_step_and_trains_alike():
    def train(cached):
        model = build()
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-2, fused=True)
        handle = fake_quantize(model)
        counter = mock.patch.object(projection, "rounded_weight", wraps=projection.rounded_weight)
        with counter as rounding, handle.cached() if cached else nullcontext():
            for _ in range(3):
                logits(model)
                gradients(model)
                optimizer.step()
            return logits(model), rounding.call_count

    (want, _), (got, count) = train(False), train(True)
    assert torch.equal(got, want)
    assert count == 4 * 2 * (4 + 3 + 2)  # versions, layers, and the matrices in each


def test_cached_follows_load_state_dict_and_is_not_copied():
    model, other = build(), zoo.build("qwen2_moe", seed=1).to(DEVICE)
    fake_quantize(other)
    with fake_quantize(model).cached():
        before = logits(model)
        twin = copy.deepcopy(model)
        model.load_state_dict(other.state_dict())
        assert torch.equal(logits(model), logits(other))
        assert torch.equal(logits(twin), before)
    twin.model.layers[0].self_attn.o_proj.weight.data.mul_(2)
    assert not torch.equal(logits(twin), before)


def test_row_parallel_layers_take_scales_over_each_ranks_columns():
    x = torch.randn(4, 128, device=DEVICE)
    x[:, 0] = 1e6  # under one scale, the other columns underflow
    model = build("qwen3", head_dim=32)
    attention = model.model.layers[0].self_attn
    fake_quantize(model, tp_size=2)
    for layer, shards in ((attention.o_proj, 2), (attention.q_proj, 1)):
        layer.weight.data[:, 0] = 0
        for tried in (1, 2):
            want = straight_through.linear(x, layer.weight, layer.bias, "folded", tried)
            assert torch.allclose(layer(x), want, atol=1e-5) == (tried == shards)


def test_a_layer_whose_shard_splits_a_block_is_left_out():
    def leaves(**sizes):
        return {name.split(".", 4)[-1] for name in fake_quantize(build(), **sizes).layers}

    whole = {"qkv_proj", "o_proj", "shared_expert.gate_up_proj"}
    assert leaves(tp_size=2) == whole | {"experts"}
    assert leaves(tp_size=4) == whole
    assert leaves(tp_size=4, ep_size=2) == whole | {"experts"}


def test_wrappers_and_device_hooks_change_nothing():
    model, wrapped = build(), build()
    plain, ignore = logits(model), "layers.0.self_attn"
    layers = fake_quantize(model, ignore=ignore).layers
    for index, layer in enumerate(wrapped.model.layers):
        add_hook_to_module(layer.self_attn.o_proj, hook := ModelHook())
        wrapped.model.layers[index] = checkpoint_wrapper(layer)
    handle = fake_quantize(nn.ModuleDict({"module": wrapped}), ignore=ignore)
    with mock.patch.object(hook, "post_forward", wraps=hook.post_forward) as called:
        assert handle.layers == layers and torch.equal(logits(wrapped), logits(model))
    assert called.called
    handle.remove()
    assert torch.equal(logits(wrapped), plain)


def test_a_wrappers_own_layers_stay_plain():
    head = nn.Sequential(nn.Sequential(nn.Linear(128, 128)))
    wrapper = nn.ModuleDict({"pretrained_model": build(), "v_head": head})
    ignore = r"re:model\.layers\.0\."
    assert (
        fake_quantize(wrapper, ignore=ignore).layers == fake_quantize(build(), ignore=ignore).layers
    )


def test_remove_reaches_a_layer_that_was_copied_within_the_model():
    plain = logits(model := build())
    handle, attention = fake_quantize(model), model.model.layers[0].self_attn
    attention.o_proj = copy.deepcopy(attention.o_proj)
    handle.remove()
    assert torch.equal(logits(model), plain)


def test_what_shows_only_in_the_forward_pass_is_refused_there():
    fake_quantize(adapted := build())
    register_parametrization(adapted.model.layers[1].mlp.experts, "down_proj", nn.Identity())
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts\.\w+ is parametrized"):
        logits(adapted)
    fake_quantize(offloaded := build())
    offloaded.model.layers[0].self_attn.k_proj.to("meta")
    with pytest.raises(ValueError, match="k_proj is offloaded"):
        logits(offloaded)


def test_a_model_may_get_its_values_afterwards():
    model = build()
    with torch.device("meta"):
        empty = type(model)(model.config).eval()
    fake_quantize(empty), fake_quantize(model)
    empty.load_state_dict(model.state_dict(), assign=True)
    empty.model.rotary_emb = model.model.rotary_emb
    assert torch.equal(logits(empty), logits(model))


def _gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=64, n_head=2))


def _mamba():
    sizes = {"mamba_num_heads": 16, "mamba_head_dim": 32, "ssm_state_size": 32}
    return zoo.build("nemotron_h", layers_block_type=["mamba", "mlp", "attention", "moe"], **sizes)


def _falcon():
    return transformers.FalconForCausalLM(transformers.FalconConfig(**SIZES))


def _parametrized():
    model = build()
    register_parametrization(model.model.layers[1].self_attn.o_proj, "weight", nn.Identity())
    return model


def _patched():
    model = build()
    model.model.layers[1].self_attn.o_proj.forward = torch.relu
    return model


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (_gpt2, {}, r"GPT2LMHeadModel: transformer\.h\.0\.attn\.c_attn is in a Conv1D"),
        (_falcon, {}, "query_key_value is in a FalconLinear"),
        (_mamba, {}, r"mixer\.out_proj has its weight read directly"),
        (_parametrized, {}, "o_proj is parametrized"),
        (lambda: nn.ModuleDict({"actor": build(), "critic": build()}), {}, "actor and critic"),
        (_patched, {}, r"layers\.1\.self_attn\.o_proj: its forward pass has been replaced"),
        (lambda: more_models.build("qwen2_5_vl"), {}, r"visual\.blocks\.0\.attn\.qkv is in a vis"),
        (lambda: nn.Linear(32, 32), {}, "Linear: it has no layer that a server quantizes"),
        (build, {"ignore": "q_proj"}, "q_proj is ignored but .*k_proj is not"),
        (build, {"ignore": "experts.1"}, "is ignored but"),
        (build, {"ignore": "oproj"}, "'oproj' matches no layer of Qwen2MoeForCausalLM"),
        (build, {"compute": "auto"}, "compute is 'auto'"),
        (build, {"tp_size": 0}, "tp_size must be"),
        (build, {"ep_size": 2}, "ep_size 2 must divide tp_size 1"),
    ],
)
def test_what_cannot_be_imitated_is_refused_and_nothing_changes(make, options, message):
    model = make()
    before = [vars(module).get("forward") for module in model.modules()]
    with pytest.raises(ValueError, match=message):
        fake_quantize(model, **options)
    assert [vars(module).get("forward") for module in model.modules()] == before


@pytest.mark.parametrize("compute", COMPUTE_MODES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shards", [1, 2])
def test_the_function_rounds_one_weight(compute, dtype, shards):
    torch.manual_seed(0)
    weight = torch.randn(3, 8, 128, dtype=dtype, device=DEVICE)
    weight[..., 0] *= 1e5  # so that folding changes the rest of its shard
    got = fake_quantize_weight(weight.requires_grad_(), compute=compute, shards=shards)
    assert torch.equal(got, straight_through.weight(weight, compute, shards))
    got.backward(grad := torch.randn_like(got))
    assert torch.equal(weight.grad, grad)


def test_the_function_refuses_a_split_block():
    with pytest.raises(ValueError, match=r"multiple of 64, not \[4, 96\]"):
        fake_quantize_weight(torch.ones(4, 96), shards=2)


class _EngineLinear(nn.Linear):
    """Gets its weights as Transformer Engine's layers do."""

    def _get_weight_tensors(self):
        return [self.weight]

    def forward(self, x):
        return nn.functional.linear(x, *self._get_weight_tensors())


def test_the_manuals_megatron_hooks_round_each_projection_once():
    page = (Path(__file__).parents[2] / "docs" / "rl.md").read_text()
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[-1], hooks := {})
    names = ("linear_qkv", "linear_fc2", "linear_kv_up_proj")
    layer = nn.ModuleDict({name: _EngineLinear(64, 8, bias=False) for name in names})
    chunks, x = [nn.ModuleDict({"layers": nn.ModuleList([layer])})], torch.randn(2, 64)
    args = SimpleNamespace(gradient_accumulation_fusion=False)
    hooks["before_log_prob"](args, chunks, "")
    first = layer.linear_qkv._get_weight_tensors
    hooks["before_train_step"](args, 0, 0, chunks, None, None)
    assert layer.linear_qkv._get_weight_tensors is first
    for name, module in layer.items():
        rounded = straight_through.weight(module.weight, "weight-only")
        assert torch.equal(module(x), x @ (module.weight if "kv_up" in name else rounded).T)
