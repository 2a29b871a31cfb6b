"""Each fused family through the real server on a GPU, beside the same server without fusion."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support import zoo
from support.replies import PROMPTS, Replies, typical_distance
from support.server import serve
from support.targets import ON_GPU

pytestmark = pytest.mark.skipif(not ON_GPU, reason="the kernels for a few tokens need a GPU")

FLAGS = "--quantization mxfp8 --skip-tokenizer-init --cuda-graph-bs-prefill 256"
FLAGS += " --cuda-graph-bs-decode 1 2 4 16"
ASKED = PROMPTS + [PROMPTS[0][at : at + 10] for at in range(10, 100, 10)]
# The sizes are those that the kernels for a few tokens take, and attention's are built for.
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 2}
WIDE |= {"num_key_value_heads": 1, "head_dim": 128}
EXPERTS = {"moe_intermediate_size": 128, "num_experts_per_tok": 4}
ROUTED = {**EXPERTS, "n_routed_experts": 128, "n_group": 8, "topk_group": 4}
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
LATENT |= {"num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": 128}
ATTENTION, MLP = {"attention_norm", "rope"}, {"mlp_norm", "swiglu"}
FAMILIES = {
    "llama": (WIDE, "", ATTENTION | MLP),
    "qwen3": (WIDE, "", ATTENTION | MLP),
    "qwen3_moe": (WIDE | EXPERTS | {"num_experts": 64}, "", ATTENTION | {"router"}),
    "glm4_moe": (WIDE | ROUTED, "", ATTENTION | MLP | {"router"}),
    # On a GPU, GLM's shared expert joins the routed ones. This one runs on a second stream.
    "deepseek_v3": (
        ROUTED | LATENT,
        "--attention-backend triton --disable-shared-experts-fusion",
        MLP | {"router"},
    ),
}


def distances(replies, model):
    want = replies.by(model)
    phases = ~replies.decoded, replies.decoded
    return [typical_distance(replies.logprobs[rows], want[rows]) for rows in phases]


@pytest.mark.parametrize("compute", ["folded", "weight-only"])
@pytest.mark.parametrize("name", FAMILIES)
def test_fused_is_as_near_to_float32_as_unfused(tmp_path, name, compute):
    sizes, flags, fusions = FAMILIES[name]
    models = [zoo.build(name, seed, **sizes) for seed in (0, 1)]
    for key, parameter in models[0].named_parameters():  # wide attention would drown out the rest
        parameter.data /= (
            4 if key.endswith(("q_proj.weight", "kv_b_proj.weight", "o_proj.weight")) else 1
        )
    path, other = (zoo.save(model, name, tmp_path / str(i)) for i, model in enumerate(models))

    def run(fuse):
        env = {"MXFP8_COMPUTE": compute, "MXFP8_FUSE": fuse, "TORCHDYNAMO_DISABLE": "1"}
        with serve(tmp_path / f"fuse-{fuse}", path, *f"{FLAGS} {flags}".split(), env=env) as server:

            def ask(size):
                server.ask_text("/flush_cache?timeout=30")
                batches = (ASKED[at : at + size] for at in range(0, len(ASKED), size))
                infos = [i for batch in batches for i in server.generate(batch, 32, top=256)]
                return Replies(infos, ASKED)

            replies = [ask(size) for size in (1, 2, 3, len(ASKED))]
            for folder in (other, path):
                server.ask("/update_weights_from_disk", model_path=str(folder))
                assert torch.equal(ask(1).logprobs, replies[0].logprobs) == (folder == path)
            assert "cuda graph: True" in server.log
            return replies, set(server.get("/server_info").json()["mxfp8"]["fusions"])

    with ThreadPoolExecutor() as pool:
        (fused, installed), (unfused, _) = pool.map(run, "10")
    assert installed - {"experts_norm"} == fusions
    for ours, theirs in zip(fused, unfused, strict=True):
        got, want = distances(ours, models[0]), distances(theirs, models[0])
        print(f"{name} {compute}: prefill and decode {got}, unfused {want}")
        assert got == pytest.approx(want, rel=0.15)
