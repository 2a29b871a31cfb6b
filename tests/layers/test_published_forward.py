"""The large models' classes whose attention also runs on a CPU, against transformers."""

import pytest

from support import more_models, published
from support.replies import typical_distance
from support.runner import reference_logprobs, running, served_logprobs

# Gemma 4 refuses torch_native by name, but gets it in place of this one.
GEMMA = {"attention_backend": "intel_amx"}
FLAGS = {"llama4": {"max_total_tokens": 2048}, "gemma4": GEMMA, "gemma4_moe": GEMMA, "kimi_k25": {}}


@pytest.mark.parametrize("name", FLAGS)
def test_only_bfloat16_parts_it_from_the_rounded_model(tmp_path, weight_only, name):
    model = published.build(name)
    path = more_models.save(model, name, tmp_path)
    with more_models.buildable(), running(path, quantization="mxfp8", **FLAGS[name]) as runner:
        got = served_logprobs(runner)
    want = reference_logprobs(published.rounded(model))
    assert typical_distance(got, want) < 0.25 * typical_distance(reference_logprobs(model), want)
