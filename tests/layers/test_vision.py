"""Vision-language models whose tower has a K that is no multiple of 32, as the real ones have."""

import pytest
import torch
import transformers

from mxfp8_plugin.integration import review
from support import zoo
from support.layers import convert
from support.models import SIZES
from support.runner import TOLERANCE, error, reference_logprobs, running, served_logprobs

ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
TOKENS = {"image_token_id": 251, "video_token_id": 252, "vision_start_token_id": 253}
TOWER = {"depth": 2, "hidden_size": 64, "num_heads": 2, "out_hidden_size": 128, "patch_size": 4}
# SGLang pads 220 to whole blocks, as it does Qwen2.5-VL's 3420. It leaves 208, like Qwen3-VL's 4304.
MODELS = {
    "Qwen2_5_VL": ({}, {"intermediate_size": 220, "fullatt_block_indexes": [1], "window_size": 16}),
    "Qwen3VL": (
        {"head_dim": 32, "rope_parameters": {**ROPE, "mrope_interleaved": True}},
        {"intermediate_size": 208, "deepstack_visual_indexes": [0], "num_position_embeddings": 16},
    ),
}
GRID = torch.tensor([[1, 8, 8]])
PIXELS = torch.randn(64, 3 * 2 * 4 * 4, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def features(model):
    out = model.model.visual(PIXELS, GRID)
    return torch.cat([out.pooler_output, *getattr(out, "deepstack_features", [])], 1)


@pytest.mark.parametrize("serialized", [False, True])
@pytest.mark.parametrize("stem", MODELS)
def test_tower_and_text_match(tmp_path, weight_only, stem, serialized):
    model_class, (text, tower) = (
        getattr(transformers, f"{stem}ForConditionalGeneration"),
        MODELS[stem],
    )
    config = model_class.config_class(
        text_config={**SIZES, "rope_parameters": ROPE, **text},
        vision_config={**TOWER, **tower},
        **TOKENS,
    )
    model = zoo.seeded(model_class, config)
    path = zoo.save(model, stem, tmp_path / "bf16", served="float32")
    path = convert(path, tmp_path / "mxfp8") if serialized else path
    with running(path, quantization="mxfp8", dtype="float32") as runner, torch.no_grad():
        summary = review.summarize(runner.model)
        seen, said = runner.model.visual(PIXELS, GRID), served_logprobs(runner)
    want = zoo.rounded(model, kept="visual" if serialized else r"blocks\.\d\.mlp\.linear_fc2")
    assert error(seen, features(want)) < TOLERANCE
    assert error(said, reference_logprobs(want)) < TOLERANCE
    assert (error(seen, features(model)) > 100 * TOLERANCE) != serialized
    split = summary.left_out.get("whose K per rank is no multiple of 32", [])
    assert len(split) == (2 if stem == "Qwen3VL" and not serialized else 0)
