"""Two ranks of the real server on the CPU, against transformers in float32."""

import json
import os
import subprocess
import sys

import pytest

from support import drift, zoo
from support.models import convert, seeded_checkpoint
from support.pushing import Trainer
from support.replies import PROMPTS, Replies
from support.server import environment, serve
from support.targets import ON_GPU
from support.updates import tensors_of
from support.zoo import TOLERANCE

pytestmark = [pytest.mark.slow, pytest.mark.skipif(ON_GPU, reason="it would take two GPUs")]

MXFP8 = ["--quantization", "mxfp8", "--skip-tokenizer-init"]
# SGLang would spend most of the test compiling its routers.
EXACTLY = {"MXFP8_COMPUTE": "weight-only", "TORCHDYNAMO_DISABLE": "1"}
ONE_KV_HEAD = {"num_key_value_heads": 1}
# At TP 2, o_proj's K is 48 and down_proj's 80. The experts' 48 leaves all of them unquantized.
SPLIT = {"num_attention_heads": 6, "head_dim": 16, "intermediate_size": 160}
SPLIT["moe_intermediate_size"] = 96
REBALANCING = "--enable-eplb --eplb-rebalance-num-iterations 5 --ep-num-redundant-experts 2"
LAUNCHES = {
    "tp": ("qwen3_moe", ONE_KV_HEAD, "--tp 2", "4 dense and 2 MoE"),
    "tp-split-blocks": ("glm4_moe", SPLIT, "--tp 2", "4 dense layers; left out 5 whose K"),
    "tp-latent": ("deepseek_v3", {}, "--tp 2", "10 dense and 1 MoE"),
    "ep": ("qwen3_moe", ONE_KV_HEAD, "--tp 2 --ep 2", "4 dense and 2 MoE"),
    "ep-latent": ("deepseek_v3", {}, "--tp 2 --ep 2", "10 dense and 1 MoE"),
    "ep-rebalanced": ("qwen3_moe", {}, f"--tp 2 --ep 2 {REBALANCING}", "4 dense and 2 MoE"),
    "pp": ("qwen3_moe", {}, "--pp-size 2", "2 dense and 1 MoE"),
    "dp": ("qwen3_moe", {}, "--dp-size 2", "4 dense and 2 MoE"),
    "dp-attention": (
        "qwen3_moe",
        {},
        "--tp 2 --dp-size 2 --enable-dp-attention",
        "4 dense and 2 MoE",
    ),
}


DP_ATTENTION = """
import torch
from sglang.srt.distributed.parallel_state import GroupCoordinator as Group
from sglang.srt.layers import dp_attention
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend

Group.all_gather_into_tensor = Group._all_gather_into_tensor
Group.reduce_scatter_tensor = Group._reduce_scatter_tensor
dp_attention.memcpy_func = dp_attention.memcpy_cpu
TorchNativeAttnBackend.get_cuda_graph_seq_len_fill_value = lambda _: 1
torch.tensor = lambda *args, pin_memory=False, make=torch.tensor, **rest: make(*args, **rest)
"""
BALANCER = """
import torch
from sglang.srt.eplb import expert_distribution

expert_distribution.get_device = lambda: "cpu"
torch.cpu.empty_cache = torch.cpu.is_current_stream_capturing = lambda: False
"""
STAND_INS = {"dp-attention": DP_ATTENTION, "ep-rebalanced": BALANCER}


def standing_in(folder, code):
    """For features that want a GPU's memory or operators. Every Python process runs it first."""
    (folder / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": os.pathsep.join([str(folder), *filter(None, [os.getenv("PYTHONPATH")])])}


@pytest.mark.parametrize("launch", LAUNCHES)
def test_online_and_then_serialized_weights_match(tmp_path, launch):
    name, sizes, flags, layers = LAUNCHES[launch]
    first, second = (zoo.build(name, seed, **sizes) for seed in (0, 1))
    path = zoo.save(first, name, tmp_path / "first")
    converted = convert(zoo.save(second, name, tmp_path / "second"), tmp_path / "mxfp8")
    kept = r"o_proj|down_proj|\.experts" if sizes is SPLIT else None
    flags = [*MXFP8, "--dtype", "float32", *flags.split()]
    env = {**EXACTLY, **(standing_in(tmp_path, STAND_INS[launch]) if launch in STAND_INS else {})}
    with serve(tmp_path, path, *flags, env=env) as server:
        assert f"quantized {layers}" in server.log
        described = server.get("/server_info").json()["mxfp8"]["layers"]
        assert {f"model.layers.{i}.self_attn.o_proj" for i in (0, 1)} <= set(described)
        # One by one too, so that each replica gets the long prompt and a rank goes idle.
        online = [Replies.of(server), *(Replies.of(server, PROMPTS[:1]) for _ in range(2))]
        server.ask("/update_weights_from_disk", model_path=str(converted))
        serialized = Replies.of(server)
        assert ("rebalance end" in server.log) == (launch == "ep-rebalanced")
    errors = [replies.error(zoo.rounded(first, kept)) for replies in online]
    errors.append(serialized.error(zoo.rounded(second)))
    print(f"{launch}: largest error of a logprob {max(errors):.1e}")
    assert max(errors) < TOLERANCE
    assert online[0].error(first) > 100 * TOLERANCE


@pytest.mark.parametrize("launch", ["pp", "dp-attention"])
def test_every_rank_turns_requests_away_from_a_mixture(tmp_path, launch):
    name, sizes, flags, _ = LAUNCHES[launch]
    path = zoo.save(zoo.build(name, **sizes), name, tmp_path / "model")
    first, last = (f"model.layers.{layer}.input_layernorm.weight" for layer in (0, 1))
    env = {**EXACTLY, **(standing_in(tmp_path, STAND_INS[launch]) if launch in STAND_INS else {})}
    with serve(tmp_path, path, *MXFP8, *flags.split(), env=env) as server:
        trainer, tensors, before = Trainer(server, 2), tensors_of(path), server.logprobs(PROMPTS[0])
        with trainer.session():
            assert trainer.tensors({first: 2 * tensors[first]}).ok
            assert not trainer.tensors({last: tensors[last] / 0}).ok
        assert last in trainer.ended.text and not trainer.ended.ok
        for _ in range(3):
            assert server.post("/generate", input_ids=PROMPTS[0]).status_code == 503
        server.ask("/update_weights_from_disk", model_path=str(path))
        assert server.logprobs(PROMPTS[0]) == before


def test_folded_bfloat16_is_as_near_on_two_ranks_as_on_one(tmp_path):
    path = seeded_checkpoint(tmp_path / "model", "moe")
    prompts, drifts = [list(range(start, start + 120)) for start in range(2, 380, 24)], []
    for index, flags in enumerate(["", "--tp 2", "--tp 2 --ep 2"]):
        env = {"MXFP8_COMPUTE": "folded"}
        with serve(tmp_path / str(index), path, *MXFP8, *flags.split(), env=env) as server:
            drifts.append(
                drift.measure(path, server.generate(prompts, top=512), "folded")[0].served
            )
    assert drifts[1:] == pytest.approx([drifts[0]] * 2, rel=0.15)


ENGINE = """
import json, sys, sglang

if __name__ == "__main__":
    folder, prompts, flags = sys.argv[1], json.loads(sys.argv[2]), json.loads(sys.argv[3])
    engine = sglang.Engine(device="cpu", dtype="float32", skip_tokenizer_init=True, **flags)
    if "load_format" not in flags:
        engine.save_sharded_model(path=folder, pattern=None, max_size=200_000)
    replies = engine.generate(
        input_ids=prompts,
        sampling_params={"temperature": 0, "max_new_tokens": 4, "ignore_eos": True},
        return_logprob=True,
        logprob_start_len=0,
        top_logprobs_num=256,
    )
    json.dump([reply["meta_info"] for reply in replies], open("replies.json", "w"))
    engine.shutdown()
"""


def test_sharded_state_saved_by_two_ranks_serves_the_same_bits(tmp_path):
    model, state = zoo.build("deepseek_v3"), tmp_path / "state"
    path = convert(zoo.save(model, "deepseek_v3", tmp_path / "bf16"), tmp_path / "mxfp8")
    state.mkdir()
    (state / "config.json").write_text((path / "config.json").read_text())
    (tmp_path / "engine.py").write_text(ENGINE)

    def run(name, **flags):
        (folder := tmp_path / name).mkdir()
        arguments = [state, json.dumps(PROMPTS[:1]), json.dumps({"tp_size": 2, **flags})]
        command = [sys.executable, tmp_path / "engine.py", *arguments]
        env = {**environment(folder), **EXACTLY}
        subprocess.run(command, cwd=folder, env=env, check=True, timeout=600)
        return Replies(json.loads((folder / "replies.json").read_text()), PROMPTS[:1])

    saved = run("saving", model_path=str(path))
    loaded = run("loading", model_path=str(state), load_format="sharded_state")
    assert len(list(state.glob("model-rank-1-*"))) > 1
    assert loaded.logprobs.equal(saved.logprobs)
    assert loaded.error(zoo.rounded(model)) < TOLERANCE
