"""Other architectures and features through the real server, in its default arithmetic.

Most need a kernel that SGLang has for a GPU only. tests/layers has those on the CPU, far more
tightly, but with plain torch in that kernel's place.
"""

import pytest
import torch

from support import zoo
from support.additions import add_adapter, add_prediction_head
from support.models import convert
from support.replies import PROMPTS, Replies, typical_distance
from support.server import serve
from support.targets import ON_GPU, slow_on_cpu

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="SGLang has no CPU kernel for this")

MXFP8 = ["--quantization", "mxfp8", "--skip-tokenizer-init"]
# FlashAttention and the router's kernels are built for the real models' sizes.
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
LATENT |= {"num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": 128}
TRITON = ["--attention-backend", "triton"] if ON_GPU else []
DRAFTING = "--speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4"


def deepseek(seed=0):
    """Its wide attention is turned down, or it would drown out the experts."""
    model = zoo.build("deepseek_v3", seed, **LATENT)
    for name, parameter in model.named_parameters():
        parameter.data /= 4 if name.endswith(("kv_b_proj.weight", "o_proj.weight")) else 1
    return model


def check_near(replies, model, base=None, roundings=2):
    """Rounded weights are some way off. Each further rounding adds as much again, in squares."""
    weights_alone = typical_distance(replies.by(base or zoo.rounded(model)), replies.by(model))
    distance = replies.distance(model)
    print(f"distance {distance:.3f}, of rounded weights alone {weights_alone:.3f}")
    assert distance < (2 * roundings) ** 0.5 * weights_alone


def check_routed_scaling(replies, model):
    """It is far nearer to the model than to one that scales never, or twice."""
    right = replies.distance(model)
    scaling = [m for m in model.modules() if hasattr(m, "routed_scaling_factor")]
    factor = model.config.routed_scaling_factor
    for wrong in (1.0, factor**2):
        for module in scaling:
            module.routed_scaling_factor = wrong
        assert replies.distance(model) > 1.5 * right


@slow_on_cpu
def test_deepseek_serialized_and_then_updated(tmp_path):
    first, second = deepseek(0), deepseek(1)
    path = convert(zoo.save(first, "deepseek_v3", tmp_path / "first"), tmp_path / "mxfp8")
    flags = ["--skip-tokenizer-init", "--enforce-shared-experts-fusion"]
    with serve(tmp_path, path, *flags, env={"TORCHDYNAMO_DISABLE": "1"}) as server:
        assert "8 dense and 1 MoE layers; left out 2 absorbed into latent" in server.summary
        check_near(Replies.of(server), first)
        other = zoo.save(second, "deepseek_v3", tmp_path / "second")
        server.ask("/update_weights_from_disk", model_path=str(other))
        alone = Replies.of(server, PROMPTS[2:], new_tokens=48)  # mostly decoded, at batch 1
    check_near(alone, second)
    check_routed_scaling(alone, second)


@needs_gpu
@pytest.mark.parametrize("name", ["gemma2", "qwen2_moe", "glm4_moe", "minimax_m2", "nemotron_h"])
def test_an_architecture(tmp_path, name):
    model = zoo.build(name, head_dim=64, **({"rotary_dim": 64} if name == "minimax_m2" else {}))
    path = zoo.save(model, name, tmp_path / "model")
    flags = ["--disable-radix-cache"] if name == "nemotron_h" else TRITON
    with serve(tmp_path, path, *MXFP8, *flags) as server:
        replies = Replies.of(server)
    check_near(replies, model)
    if "routed_scaling_factor" in zoo.KINDS[name].sizes:
        check_routed_scaling(replies, model)


@needs_gpu
def test_feature_lora(tmp_path):
    model, targets = zoo.build("qwen3"), ("q_proj", "k_proj", "v_proj", "o_proj", "down_proj")
    path = zoo.save(model, "qwen3", tmp_path / "model")
    adapted = add_adapter(model, tmp_path / "a", targets)
    on_rounded = add_adapter(zoo.rounded(model), tmp_path / "same", targets)
    with serve(tmp_path, path, *MXFP8, "--lora-paths", f"a={tmp_path / 'a'}") as server:
        plain = Replies.of(server)
        asked = Replies(server.generate(PROMPTS, 8, top=256, adapter="a"))
    check_near(plain, model)
    check_near(asked, adapted, on_rounded)
    assert asked.distance(model) > 2 * asked.distance(adapted)


@needs_gpu
def test_feature_offload_with_an_fp8_kv_cache(tmp_path):
    model = zoo.build("qwen3_moe", head_dim=128)
    path = zoo.save(model, "qwen3_moe", tmp_path / "model")
    flags = ["--cpu-offload-gb", "1", "--kv-cache-dtype", "fp8_e4m3"]
    with serve(tmp_path, path, *MXFP8, *flags) as server:
        assert server.summary.endswith("unfused with --cpu-offload-gb")
        check_near(Replies.of(server), model, roundings=3)
        server.ask("/weights_checker", action=f"compare:{path}")


def accepted(infos):
    """Tokens for each step of the target."""
    return sum(i["completion_tokens"] for i in infos) / sum(i["spec_verify_ct"] for i in infos)


@needs_gpu
def test_feature_a_bfloat16_draft_is_accepted_as_often_as_it_agrees(tmp_path):
    """The draft is the unquantized model, so a bfloat16 target would accept all 4 tokens."""
    model = zoo.build("qwen3")
    path = zoo.save(model, "qwen3", tmp_path / "model")
    flags = f"--speculative-algorithm STANDALONE --speculative-draft-model-path {path} {DRAFTING}"
    flags += " --speculative-draft-model-quantization unquant"
    with serve(tmp_path, path, *MXFP8, *flags.split()) as server:
        assert "8 dense layers" in server.summary  # which is the only such line
        infos = server.generate(PROMPTS, 64, top=256)
    replies = Replies(infos)
    check_near(replies, model)
    agreement = torch.eq(replies.by(model).argmax(1), 0).float().mean().item()
    assert accepted(infos) > 0.8 * sum(agreement**drafted for drafted in range(4))


@needs_gpu
def test_feature_a_bfloat16_prediction_head_leaves_the_answers_alone(tmp_path):
    model = deepseek()
    path = add_prediction_head(zoo.save(model, "deepseek_v3", tmp_path / "bf16"))
    path = convert(path, tmp_path / "mxfp8", "--ignore", "layers.2")
    flags = f"--skip-tokenizer-init --speculative-algorithm NEXTN {DRAFTING}"
    with serve(tmp_path, path, *flags.split()) as server:
        infos = server.generate(PROMPTS, 32, top=256)
        assert "quantized no layers" in server.log  # the head's line
    check_near(Replies(infos), model)
    assert accepted(infos) >= 1
