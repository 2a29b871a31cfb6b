"""Other architectures and features through the real server, in its default arithmetic.

Most need a kernel that SGLang has for a GPU only. tests/layers has those on the CPU, far more
tightly, but with plain torch in that kernel's place.
"""

import re
from itertools import takewhile
from operator import eq

import pytest
import torch
from transformers import AutoModelForCausalLM, Qwen3_5ForCausalLM

from support import dialects, zoo
from support.additions import add_adapter, add_prediction_head, rescaled
from support.mixed import mixed_checkpoint
from support.models import SIZES, convert
from support.nearness import check_near
from support.replies import PROMPTS, Replies, typical_distance
from support.server import serve
from support.targets import ON_GPU, slow_on_cpu

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="SGLang has no CPU kernel for this")

MXFP8 = "--quantization mxfp8"
TRITON = "--attention-backend triton"  # needs no build of FlashAttention for the case
ONE_PREFILL_GRAPH = "--cuda-graph-bs-prefill 256"  # which the prompts fit, in place of dozens
NO_PREFILL_GRAPH = "--disable-prefill-cuda-graph"
DRAFTING = "--speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4"
DRAFTING += f" {TRITON} {NO_PREFILL_GRAPH}"
# Greedy replies repeat themselves, so a steady median of decoded rows takes several.
ASKED = PROMPTS + [PROMPTS[0][at : at + 10] for at in range(10, 60, 10)]

# Attention's kernels are built for the real models' sizes.
HEADS = {"head_dim": 128}
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
LATENT |= {"num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": 128}
# Small, because SGLang tunes its kernels over every tile that fits.
MAMBA = {"mamba_num_heads": 16, "mamba_head_dim": 32, "ssm_state_size": 32, "chunk_size": 32}
MAMBA |= {"layers_block_type": ["mamba", "mlp", "attention", "moe"]}
ARCHITECTURES = {
    # Only transformers' eager attention has the soft cap.
    "gemma2": (
        {**HEADS, "attn_logit_softcapping": 50.0, "attn_implementation": "eager"},
        TRITON,
    ),
    "qwen2_moe": ({"hidden_size": 256, "num_attention_heads": 2}, ""),  # SGLang reads no head_dim
    "glm4_moe": (HEADS, ""),
    "minimax_m2": ({**HEADS, "rotary_dim": 128}, ""),
    # Without a limit, Mamba's states take half of the GPU.
    "nemotron_h": ({**HEADS, **MAMBA}, "--disable-radix-cache --max-running-requests 16"),
}


def serving(folder, path, *flags):
    """Compiling SGLang's small helpers would take longer than the test."""
    flags = " ".join(("--skip-tokenizer-init", *flags)).split()
    return serve(folder, path, *flags, env={"TORCHDYNAMO_DISABLE": "1"})


def ask(server, prompts=ASKED, adapter=None):
    return server.generate(prompts, 40, top=256, adapter=adapter)


def replies_of(server, adapter=None):
    return Replies(ask(server, adapter=adapter), ASKED)


def turned_down(model, *names):
    """Wide mixers would drown out the experts."""
    for name, parameter in model.named_parameters():
        parameter.data /= 4 if name.endswith(tuple(f"{n}.weight" for n in names)) else 1
    return model


def deepseek(seed=0, **sizes):
    model = zoo.build("deepseek_v3", seed, **LATENT | sizes)
    return turned_down(model, "q_proj", "kv_b_proj", "o_proj")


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
    flags = [TRITON, ONE_PREFILL_GRAPH] if ON_GPU else []
    with serving(tmp_path, path, "--enforce-shared-experts-fusion", *flags) as server:
        assert "8 dense and 1 MoE layers; left out 2 absorbed into latent" in server.summary
        check_near(replies_of(server), first)
        other = zoo.save(second, "deepseek_v3", tmp_path / "second")
        server.ask("/update_weights_from_disk", model_path=str(other))
        alone = Replies([ask(server, [prompt])[0] for prompt in ASKED], ASKED)  # at batch 1
    check_near(alone, second)
    check_routed_scaling(alone, second)


@slow_on_cpu
def test_block_fp8_is_served_and_reloaded_with_a_second_rounding(tmp_path):
    models, paths = (deepseek(0), deepseek(1)), (tmp_path / "first", tmp_path / "second")
    for model, path in zip(models, paths, strict=True):
        source = zoo.save(model, "deepseek_v3", tmp_path / "bf16")
        dialects.write(source, path, dialects.in_blocks(128), r"(_proj|_mqa)\.weight$")
    flags = [TRITON, ONE_PREFILL_GRAPH] if ON_GPU else []
    with serving(tmp_path, paths[0], MXFP8, *flags) as server:
        assert "layers rounded a second time" in server.summary
        check_near(replies_of(server), models[0], roundings=3)
        reply = server.ask("/update_weights_from_disk", model_path=str(paths[1]))
        assert "Rounded a second time, from block FP8: model.layers." in reply["message"]
        check_near(replies_of(server), models[1], roundings=3)
        server.ask("/weights_checker", action=f"compare:{paths[1]}")


@needs_gpu
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture(tmp_path, name):
    sizes, flags = ARCHITECTURES[name]
    model = turned_down(zoo.build(name, **sizes), "o_proj", "out_proj")
    path = zoo.save(model, name, tmp_path / "model")
    with serving(tmp_path, path, MXFP8, ONE_PREFILL_GRAPH, flags) as server:
        counts = re.findall(r"(\d+) (?:dense|MoE)", server.summary)
        joined = 2 * (name == "glm4_moe")  # on a GPU its shared expert becomes a routed one
        assert sum(map(int, counts)) == zoo.KINDS[name].layers - joined
        replies = replies_of(server)
    check_near(replies, model)
    if "routed_scaling_factor" in zoo.KINDS[name].sizes:
        check_routed_scaling(replies, model)


@needs_gpu
def test_qwen3_5_keeps_its_recurrent_gates_in_16_bits(tmp_path):
    sizes = {**SIZES, **HEADS, "layer_types": ["linear_attention", "full_attention"]}
    sizes |= {"full_attention_interval": 2, "linear_num_key_heads": 8, "linear_num_value_heads": 16}
    model = zoo.seeded(Qwen3_5ForCausalLM, Qwen3_5ForCausalLM.config_class(**sizes))
    path = zoo.save(turned_down(model, "o_proj", "out_proj"), "qwen3_5", tmp_path / "model")
    flags = MXFP8, TRITON, NO_PREFILL_GRAPH, "--disable-radix-cache --max-running-requests 16"
    with serving(tmp_path, path, *flags) as server:
        assert "8 dense layers" in server.summary
        replies = replies_of(server)
    check_near(replies, model)


@slow_on_cpu
def test_layers_that_folding_would_damage_are_served_beside_folded_ones(tmp_path, monkeypatch):
    monkeypatch.setenv("MXFP8_COMPUTE", "folded")
    model = rescaled(zoo.build("qwen3_moe", **HEADS))
    path = zoo.save(model, "qwen3_moe", tmp_path / "model")
    with serving(tmp_path, path, MXFP8, *[ONE_PREFILL_GRAPH] * ON_GPU) as server:
        assert server.log.count("It is served in exact compute") == 2
        before = replies_of(server)
        server.ask("/update_weights_from_disk", model_path=str(path))
        server.ask("/weights_checker", action=f"compare:{path}")
        after = replies_of(server)
    check_near(before, model)
    check_near(after, model)


@needs_gpu
@pytest.mark.parametrize("experts", ["MXFP4", "INT4"])
def test_four_bit_experts_beside_weight_only_layers(tmp_path, experts):
    """Only bfloat16's roundings lie between it and the stored values, far less than MXFP8's."""
    model = zoo.build("qwen3_moe", **HEADS)
    source, path = zoo.save(model, "qwen3_moe", tmp_path / "source"), tmp_path / "mixed"
    decoded = mixed_checkpoint(source, path, experts)
    with serving(tmp_path, path, ONE_PREFILL_GRAPH) as server:
        assert f"{experts} MoE" in server.summary and "MoE triton-a16" in server.summary
        replies = replies_of(server)
    stored = AutoModelForCausalLM.from_pretrained(decoded, dtype=torch.float32)
    weights_alone = typical_distance(replies.by(zoo.rounded(model)), replies.by(model))
    print(f"distance {replies.distance(stored):.3f}, of MXFP8 weights alone {weights_alone:.3f}")
    assert replies.distance(stored) < 0.5 * weights_alone


@needs_gpu
@pytest.mark.parametrize(("name", "layers"), [("qwen3", "8 dense"), ("qwen3_moe", "2 MoE")])
def test_feature_lora(tmp_path, name, layers):
    model = zoo.build(name, **HEADS)
    targets = "q_proj", "k_proj", "v_proj", "o_proj", "down_proj"
    targets += ("gate_proj", "up_proj") * (name == "qwen3_moe")
    path = zoo.save(model, name, tmp_path / "model")
    adapted = add_adapter(model, tmp_path / "a", targets)
    on_rounded = add_adapter(zoo.rounded(model), tmp_path / "same", targets)
    flags = MXFP8, NO_PREFILL_GRAPH, f"--lora-paths a={tmp_path / 'a'}"
    with serving(tmp_path, path, *flags) as server:
        assert f"{layers} layers" in server.summary
        plain = replies_of(server)
        asked = replies_of(server, adapter="a")
    check_near(plain, model)
    check_near(asked, adapted, on_rounded)
    assert asked.distance(model) > 2 * asked.distance(adapted)


@needs_gpu
def test_feature_offload_with_an_fp8_kv_cache(tmp_path):
    model = zoo.build("qwen3_moe", **HEADS)
    path = zoo.save(model, "qwen3_moe", tmp_path / "model")
    flags = MXFP8, TRITON, NO_PREFILL_GRAPH, "--cpu-offload-gb 1 --kv-cache-dtype fp8_e4m3"
    with serving(tmp_path, path, *flags) as server:
        assert server.summary.endswith("unfused with --cpu-offload-gb")
        check_near(replies_of(server), model, roundings=3)
        server.ask("/weights_checker", action=f"compare:{path}")


@needs_gpu
def test_feature_offloaded_experts_and_their_update(tmp_path):
    """Only DeepSeek has this offloader. It moves the experts' elements, and leaves their scales."""
    first, second = deepseek(0), deepseek(1)
    path = zoo.save(first, "deepseek_v3", tmp_path / "first")
    other = zoo.save(second, "deepseek_v3", tmp_path / "second")
    flags = MXFP8, TRITON, NO_PREFILL_GRAPH, "--offload-group-size 1 --offload-mode cpu"
    with serving(tmp_path, path, *flags) as server:
        assert "params=['w13_weight', 'w2_weight']" in server.log
        assert "1 MoE layers" in server.summary
        before = replies_of(server)
        server.ask("/update_weights_from_disk", model_path=str(other))
        server.ask("/weights_checker", action=f"compare:{other}")
        after = replies_of(server)
    check_near(before, first)
    check_near(after, second)
    check_routed_scaling(after, second)


def accepted(infos):
    """Tokens for each step of the target."""
    return sum(i["completion_tokens"] for i in infos) / sum(i["spec_verify_ct"] for i in infos)


@torch.no_grad()
def accepted_from(draft, sequences):
    """What `accepted` should be. SGLang hides the first token from a draft, as EAGLE needs."""
    tokens = steps = 0
    for prompt, sequence in zip(ASKED, sequences, strict=True):
        guesses = [None, None, *draft(torch.tensor([sequence[1:]])).logits[0].argmax(1).tolist()]
        at, tokens = len(prompt) + 1, tokens + len(sequence) - len(prompt)
        while at < len(sequence):
            hits = takewhile(bool, map(eq, guesses[at : at + 3], sequence[at:]))
            at, steps = at + sum(hits) + 1, steps + 1
    return tokens / steps


@needs_gpu
def test_feature_a_bfloat16_draft_is_accepted_as_often_as_it_agrees(tmp_path):
    """The draft is the unquantized model."""
    model = zoo.build("qwen3", **HEADS)
    path = zoo.save(model, "qwen3", tmp_path / "model")
    flags = f"--speculative-algorithm STANDALONE --speculative-draft-model-path {path}"
    flags += " --speculative-draft-model-quantization unquant"
    with serving(tmp_path, path, MXFP8, DRAFTING, flags) as server:
        assert "8 dense layers" in server.summary  # which is the only such line
        infos = ask(server)
    replies = Replies(infos, ASKED)
    check_near(replies, model)
    expected = accepted_from(model, replies.sequences)
    print(f"accepted {accepted(infos):.2f}, expected {expected:.2f}")
    assert expected > 1.5 and accepted(infos) == pytest.approx(expected, rel=0.08)


@needs_gpu
def test_feature_a_bfloat16_prediction_head_leaves_the_answers_alone(tmp_path):
    # SGLang's kernels for a head refuse a narrow model. These sizes need the fewest built.
    model = deepseek(hidden_size=768, q_lora_rank=None)
    path = add_prediction_head(zoo.save(model, "deepseek_v3", tmp_path / "bf16"))
    path = convert(path, tmp_path / "mxfp8", "--ignore", "layers.2")
    with serving(tmp_path, path, "--speculative-algorithm NEXTN", DRAFTING) as server:
        infos = ask(server)
        assert "1 MoE layers" in server.log and "quantized no layers" in server.log  # the head's
    check_near(Replies(infos, ASKED), model)
    assert all(info["spec_verify_ct"] > 0 for info in infos)
