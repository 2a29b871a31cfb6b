"""Each fused family through the real server on a GPU, beside the same server without fusion."""

import base64
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch

from support import families, more_models, published
from support.replies import PROMPTS, Replies, typical_distance
from support.server import serve
from support.targets import ON_GPU

pytestmark = pytest.mark.skipif(not ON_GPU, reason="the kernels for a few tokens need a GPU")

FLAGS = "--quantization mxfp8 --skip-tokenizer-init --max-running-requests 16"
FLAGS += " --cuda-graph-bs-decode 1 2 4 16 --random-seed 0"
ASKED = PROMPTS + [PROMPTS[0][at : at + 10] for at in range(10, 100, 10)]
NEW_TOKENS = 32


class Case(NamedTuple):
    sizes: dict
    fusions: set  # apart from those that only folded mode has
    flags: str = "--cuda-graph-bs-prefill 256"


# The sizes are those that the kernels for a few tokens take, and attention's are built for.
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 2}
WIDE |= {"num_key_value_heads": 1, "head_dim": 128}
EXPERTS = {"moe_intermediate_size": 128, "num_experts_per_tok": 4}
ROUTED = {**EXPERTS, "n_routed_experts": 128, "n_group": 8, "topk_group": 4}
LOCAL = {"num_local_experts": 64, "num_experts_per_tok": 4, "intermediate_size": 128}
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
LATENT |= {"num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": 128}
GEMMA = WIDE | {"query_pre_attn_scalar": 128}
# Only transformers' eager attention has it.
SOFT_CAP = {"attn_logit_softcapping": 50.0, "attn_implementation": "eager"}
MROPE = {"rope_parameters": {**more_models.ROPE, "mrope_section": [24, 20, 20]}}
MROPE["rope_parameters"]["mrope_interleaved"] = True
TOWER = published.PUBLISHED["qwen3_5"].outer
ATTENTION, NO_ROPE = {"attention_norm", "rope"}, {"attention_norm", "split_queries"}
MLP = {"mlp_norm", "swiglu"}
EAGER_PREFILL = "--disable-prefill-cuda-graph --mm-feature-transport cpu"
TRITON = "--attention-backend triton"
FAMILIES = {
    "llama": Case(WIDE, ATTENTION | MLP),
    "qwen3": Case(WIDE, ATTENTION | MLP),
    "qwen3_moe": Case(WIDE | EXPERTS | {"num_experts": 64}, ATTENTION | {"router"}),
    "glm4_moe": Case(WIDE | ROUTED, ATTENTION | MLP | {"router"}),
    # On a GPU, GLM's shared expert joins the routed ones. This one runs on a second stream.
    "deepseek_v3": Case(
        ROUTED | LATENT,
        MLP | {"router"},
        f"{TRITON} --cuda-graph-bs-prefill 256 --disable-shared-experts-fusion",
    ),
    "minimax_m2": Case(WIDE | LOCAL | {"rotary_dim": 128}, NO_ROPE | {"router"}),
    "gemma2": Case(GEMMA | SOFT_CAP, ATTENTION | MLP, f"{TRITON} --cuda-graph-bs-prefill 256"),
    "gemma3": Case(GEMMA, NO_ROPE | MLP),
    "gpt_oss": Case(WIDE | LOCAL | {"head_dim": 64}, {"rope"}, f"{TRITON} {EAGER_PREFILL}"),
    "qwen3_vl": Case(WIDE | MROPE, NO_ROPE | MLP, f"{EAGER_PREFILL} --mm-attention-backend sdpa"),
    # These take their other sizes and their flags from `published`.
    "minimax_m3_vl": Case(LOCAL, ATTENTION | MLP | {"router"}, EAGER_PREFILL),
    "qwen3_next": Case(EXPERTS | {"num_experts": 64}, {"attention_norm", "router"}, EAGER_PREFILL),
    "qwen3_5": Case({}, {"attention_norm"} | MLP, EAGER_PREFILL),
    "gemma4_moe": Case({}, NO_ROPE | MLP, EAGER_PREFILL),
}


def build(name, seed):
    sizes, kind = FAMILIES[name].sizes, published.PUBLISHED.get(name)
    if kind is None:
        model = families.build(name, seed, TOWER if name == "qwen3_vl" else {}, **sizes)
        wide = "q_proj", "kv_b_proj", "o_proj"
    else:
        sizes, wide = {"hidden_size": 256, **kind.text, **sizes}, ("out_proj",)
        model = published.balanced(families.build(name, seed, kind.outer, **sizes))
    for key, parameter in model.named_parameters():  # wide attention would drown out the rest
        parameter.data /= 4 if key.endswith(tuple(f"{n}.weight" for n in wide)) else 1
    return model


def distances(replies, model):
    want = replies.by(model)
    phases = ~replies.decoded, replies.decoded
    return [typical_distance(replies.logprobs[rows], want[rows]) for rows in phases]


def decoded_experts(server):
    """Each sequence, and the last layer's experts [tokens, top-k] for its decoded tokens."""
    sampling = {"temperature": 1, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    for prompt in ASKED:
        reply = server.ask(
            "/generate", input_ids=prompt, sampling_params=sampling, return_routed_experts=True
        )
        tokens = prompt + reply["output_ids"][:-1]
        data = bytearray(base64.b64decode(reply["meta_info"]["routed_experts"]))
        ids = torch.frombuffer(data, dtype=torch.int32).view(len(tokens), 2, -1)
        yield tokens, ids[len(prompt) :, -1]


@torch.no_grad()
def share_of_same_experts(decoded, model):
    """It is under 1 in any arithmetic, because rounding decides between experts that nearly tie."""
    *_, experts = (module for name, module in model.named_modules() if name.endswith(".experts"))
    want, same = [], []
    with experts.register_forward_pre_hook(lambda _, arguments: want.append(arguments[1])):
        for tokens, ids in decoded:
            model(torch.tensor([tokens]))
            same.append((ids[:, :, None] == want.pop()[-len(ids) :, None]).any(2))
    return torch.cat(same).float().mean().item()


@pytest.mark.parametrize("compute", ["folded", "weight-only"])
@pytest.mark.parametrize("name", FAMILIES)
def test_fused_is_as_near_to_float32_as_unfused(tmp_path, name, compute):
    case, models = FAMILIES[name], [build(name, seed) for seed in (0, 1)]
    like = name.replace("qwen3_vl", "qwen3_5")  # which has the same processor
    path, other = (published.save(m, like, tmp_path / str(i)) for i, m in enumerate(models))
    routes, flags = "router" in case.fusions, f"{FLAGS} {case.flags}"
    flags += f" {published.PUBLISHED[name].flags}" if name in published.PUBLISHED else ""
    flags += " --enable-return-routed-experts" * routes

    def run(fuse):
        env = {"MXFP8_COMPUTE": compute, "MXFP8_FUSE": fuse, "TORCHDYNAMO_DISABLE": "1"}
        folder = tmp_path / f"fuse-{fuse}"
        with serve(folder, path, *flags.split(), env=env, way="small_host") as server:

            def ask(size):
                server.ask_text("/flush_cache?timeout=30")
                batches = (ASKED[at : at + size] for at in range(0, len(ASKED), size))
                infos = [i for b in batches for i in server.generate(b, NEW_TOKENS, top=256)]
                return Replies(infos, ASKED)

            replies = [ask(size) for size in (1, 2, 3, len(ASKED))]
            for folder in (other, path):
                server.ask("/update_weights_from_disk", model_path=str(folder))
                assert torch.equal(ask(1).logprobs, replies[0].logprobs) == (folder == path)
            assert "cuda graph: True" in server.log
            print(server.summary)
            experts = list(decoded_experts(server)) if routes else None
            return replies, experts, set(server.get("/server_info").json()["mxfp8"]["fusions"])

    with ThreadPoolExecutor() as pool:
        (fused, our_experts, installed), (unfused, their_experts, _) = pool.map(run, "10")
    got, want = ([distances(r, models[0]) for r in replies] for replies in (fused, unfused))
    print(f"{name} {compute}: prefill and decode {got}, unfused {want}")
    if routes:
        ours, theirs = (share_of_same_experts(e, models[0]) for e in (our_experts, their_experts))
        print(f"the same experts as in float32: {ours:.3f}, unfused {theirs:.3f}")
        assert ours > theirs - 0.04 and theirs > 0.8
    assert got == [pytest.approx(phases, rel=0.15) for phases in want]
    assert installed - {"experts_norm", "shared_norm"} == case.fusions
