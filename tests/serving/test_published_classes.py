"""The large models' own classes through the real server, against transformers."""

import base64
import importlib.util
import io
import math

import pytest
import torch
from PIL import Image

from support import published
from support.models import convert
from support.published import PUBLISHED, on_device
from support.replies import PROMPTS, Replies, typical_distance
from support.server import serve
from support.targets import ON_GPU

FLAGS = "--quantization mxfp8 --skip-tokenizer-init --random-seed 0 --max-running-requests 16"
FLAGS += " --disable-prefill-cuda-graph --cuda-graph-bs-decode 1 8 --mm-feature-transport cpu"
ENVIRONMENT = {
    "TORCHDYNAMO_DISABLE": "1",  # compiling SGLang's small helpers would take longer than the test
    "SGLANG_JIT_DEEPGEMM_PRECOMPILE": "0",
    "SGLANG_OPT_USE_JIT_INDEXER_METADATA": "0",  # any DeepGEMM can then plan for its own kernel
    "SGLANG_DSA_FUSE_TOPK": "0",  # for `--dsa-topk-backend torch`
    "SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD": "0",  # short prompts take the sparse path too
}
ASKED = [PROMPTS[0][:100], *PROMPTS[1:], *(PROMPTS[0][at : at + 10] for at in range(10, 60, 10))]
LONG = torch.randint(3, 250, (3072,), generator=torch.Generator().manual_seed(1)).tolist()
# Each start reloads the other kind of checkpoint.
STARTS = {"online": "folded", "converted": "weight-only"}


def ask(server, *batches, new_tokens=24):
    """With sampling, because greedy replies repeat themselves."""
    infos = [i for b in batches for i in server.generate(b, new_tokens, top=256, temperature=1)]
    return Replies(infos, [prompt for batch in batches for prompt in batch])


class Judge:
    """Measures replies in units of the distance that rounding the weights alone causes.

    `folded` is held to the unquantized model. Its activations add as much again as its weights, in
    squares. `weight-only` is held to the rounded model, from which only bfloat16 parts it.
    """

    def __init__(self, model, compute, tower):
        self.models = model, published.rounded(model, tower)
        self.target, self.limit = (0, 2.0) if compute == "folded" else (1, 0.5)
        self.model, self.failures = self.models[self.target], []

    def near(self, what, replies, rows=True, roundings=0, wrong=None, **inputs):
        """`roundings` are SGLang's own, to FP8. The replies must be further from `wrong`."""
        both = [replies.by(on_device(model, **inputs)) for model in self.models]
        other = replies.by(wrong) if wrong else None
        for phase, mask in (("prefill", ~replies.decoded & rows), ("decode", replies.decoded)):
            if not mask.any():
                continue
            got, unit = replies.logprobs[mask], typical_distance(both[0][mask], both[1][mask])
            distance = typical_distance(got, both[self.target][mask]) / unit
            further = typical_distance(got, other[mask]) / unit if wrong else math.inf
            line = f"{what}, {phase}: {distance:.2f} units of {unit:.2f}"
            print(line := line + f", and {further:.2f} from the wrong model" * bool(wrong))
            if not distance < min(further, (self.limit**2 + roundings) ** 0.5):
                self.failures.append(line)


def check_selection(server, judge, kind):
    """At the end of a prompt so long that sparse attention leaves out much of it."""
    replies = ask(server, [LONG[: 3 * kind.selects]], new_tokens=48)
    last = torch.arange(len(replies.decoded)) >= len(replies.decoded) - 176
    dense = on_device(published.reading_everything(judge.model))
    judge.near("long", replies, last, kind.fp8_cache + 2 * kind.fp8_indexer, dense)


def check_tower(server, judge, name):
    pixels = torch.randint(256, (2, 16, 16, 3), generator=torch.Generator().manual_seed(0))
    # This size needs no padding, which SGLang's Gemma pools into the image and transformers' drops.
    size = (480, 336) if name == "gemma4" else (224, 224)
    image, other = (Image.fromarray(array).resize(size) for array in pixels.byte().numpy())
    processor, file = published.processor(name), io.BytesIO()
    text = [f"What is {processor.image_token} a picture of?"]
    right, wrong = (processor(text=text, images=[i], return_tensors="pt") for i in (image, other))
    prompt = right["input_ids"][0].tolist()
    right, wrong = (
        {key: inputs[key] for key in inputs if key.startswith(("pixel", "image"))}
        for inputs in (right, wrong)
    )
    image.save(file, "png")
    info = server.ask(
        "/generate",
        # SGLang wants Gemma's image with its markers, and adds MiniMax's itself.
        input_ids=prompt if name == "gemma4" else processor.tokenizer.encode(text[0]),
        image_data="data:image/png;base64," + base64.b64encode(file.getvalue()).decode(),
        sampling_params={"temperature": 0, "max_new_tokens": 1},
        return_logprob=True,
        logprob_start_len=0,
        top_logprobs_num=256,
    )["meta_info"]
    info["output_token_logprobs"] = [(0, 3)]  # an image's token here would upset transformers
    replies = Replies([info], [prompt])
    judge.near("image", replies, wrong=on_device(judge.model, **wrong), **right)


def check_class(tmp_path, name, start, flags, with_image):
    kind, compute = PUBLISHED[name], STARTS[start]
    models = [published.build(name, seed) for seed in (0, 1)]
    paths = [published.save(model, name, tmp_path / str(i)) for i, model in enumerate(models)]
    paths[start == "online"] = convert(paths[start == "online"], tmp_path / "mxfp8")
    env, failures = {**ENVIRONMENT, "MXFP8_COMPUTE": compute}, []
    if name == "deepseek_v4" and not importlib.util.find_spec("tilelang"):
        env["TEST_AVOID_TILELANG"] = "1"
    flags = f"{FLAGS} {flags}".split()
    with serve(tmp_path, paths[0], *flags, env=env, way="small_host") as server:
        print(server.summary)
        layers = server.get("/server_info").json()["mxfp8"]["layers"]
        quantized = [layer for layer in layers if "left_out" not in layers[layer]]
        tower = any("vision" in layer for layer in quantized)
        for model, path in zip(models, paths, strict=True):
            if path != paths[0]:
                print("reloading:", server.ask("/update_weights_from_disk", model_path=str(path)))
            judge = Judge(model, compute, tower)
            judge.near("short", ask(server, ASKED, ASKED[2:3]), roundings=kind.fp8_cache)
            if kind.selects:
                check_selection(server, judge, kind)
            if with_image:
                check_tower(server, judge, name)
            failures += judge.failures
        assert ("cuda graph: True" in server.log) == ON_GPU
        server.ask("/weights_checker", action=f"compare:{paths[1]}")
    assert failures == []
    assert {layer.rpartition(".")[2] for layer in quantized} >= set(kind.quantized.split())
    assert tower == (start == "online" and name.startswith("gemma4"))


@pytest.mark.skipif(not ON_GPU, reason="SGLang has their attention only for GPUs")
@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_class_is_near_float32_before_and_after_a_reload(tmp_path, name, start):
    check_class(tmp_path, name, start, PUBLISHED[name].flags, with_image=name == "minimax_m3_vl")


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="there an image's tokens see later ones, unlike in transformers")
def test_gemma_4s_quantized_tower(tmp_path):
    # It refuses torch_native by name, but gets it in place of this one.
    check_class(tmp_path, "gemma4", "online", "--attention-backend intel_amx", with_image=True)
