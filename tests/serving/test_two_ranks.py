"""Two ranks with the GPU's kernels and fusions, beside one. They share a GPU if they must."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support import zoo
from support.models import convert
from support.nearness import check_near
from support.published import balanced
from support.replies import PROMPTS, Replies, typical_distance
from support.server import serve
from support.targets import ON_GPU

pytestmark = pytest.mark.skipif(not ON_GPU, reason="test_scale_out.py has the CPU's ranks")

FLAGS = "--quantization mxfp8 --skip-tokenizer-init --random-seed 0"
FLAGS += " --disable-prefill-cuda-graph --cuda-graph-bs-decode 2 16"
# A CUDA graph cannot hold gloo's collectives, and SGLang's own all-reduces need a GPU a rank.
SHARING = "--disable-decode-cuda-graph --disable-custom-all-reduce"
SHARING += " --enforce-disable-flashinfer-allreduce-fusion"
ASKED = PROMPTS + [PROMPTS[0][at : at + 10] for at in range(10, 100, 10)]
# Half of each size is one that the kernels for a few tokens take.
SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "head_dim": 128}
SIZES |= {"moe_intermediate_size": 256, "num_experts_per_tok": 4}
FUSIONS = {"attention_norm", "rope", "router"}
MODELS = {
    "qwen3_moe": ({"num_experts": 64, "num_key_value_heads": 1}, FUSIONS),
    "glm4_moe": (
        {"n_routed_experts": 128, "n_group": 8, "topk_group": 4},
        FUSIONS | {"mlp_norm", "swiglu"},
    ),
}
LAUNCHES = {"tp": "--tp 2", "ep": "--tp 2 --ep 2"}


def ask(server):
    """In pairs, which decode with the kernels for a few tokens, and then all at once."""
    batches = [ASKED[at : at + 2] for at in range(0, 8, 2)] + [ASKED]
    infos = [i for batch in batches for i in server.generate(batch, 24, top=256, temperature=1)]
    return Replies(infos, ASKED[:8] + ASKED)


def distances(replies, model):
    want = replies.by(model)
    phases = ~replies.decoded, replies.decoded
    return [typical_distance(replies.logprobs[rows], want[rows]) for rows in phases]


@pytest.mark.parametrize("launch", LAUNCHES)
@pytest.mark.parametrize("name", MODELS)
def test_two_ranks_are_as_near_to_float32_as_one_and_take_an_update(tmp_path, name, launch):
    sizes, fusions = MODELS[name]
    models = [balanced(zoo.build(name, seed, **SIZES | sizes)) for seed in (0, 1)]
    first, second = (zoo.save(model, name, tmp_path / str(i)) for i, model in enumerate(models))
    second = convert(second, tmp_path / "mxfp8")

    def run(ranks):
        flags, env = f"{FLAGS} {LAUNCHES[launch] * (ranks - 1)}", {"TORCHDYNAMO_DISABLE": "1"}
        if ranks > torch.cuda.device_count():
            flags += f" {SHARING}"
            env |= {"TEST_SHARE_THE_GPU": "1", "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0"}
        folder = tmp_path / f"ranks-{ranks}"
        with serve(folder, first, *flags.split(), env=env, way="small_host") as server:
            info, before = server.get("/server_info").json(), ask(server)
            server.ask("/update_weights_from_disk", model_path=str(second))
            server.ask("/weights_checker", action=f"compare:{second}")
            return info, (before, ask(server))

    with ThreadPoolExecutor() as pool:
        (_, one), (info, two) = pool.map(run, (1, 2))
    print(f"{name} {launch}: fusions {info['mxfp8']['fusions']}")
    for model, alone, together in zip(models, one, two, strict=True):
        got, want = distances(together, model), distances(alone, model)
        print(f"prefill and decode {got}, on one rank {want}")
        assert got == pytest.approx(want, rel=0.15)
        check_near(together, model)
    assert (info["tp_size"], info["ep_size"]) == (2, 2 if launch == "ep" else 1)
    assert set(info["mxfp8"]["fusions"]) >= fusions
