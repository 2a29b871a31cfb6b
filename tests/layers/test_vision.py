"""Vision-language models whose tower has a K that is no multiple of 32, as the real ones have."""

import pytest
import torch
import transformers

from mxfp8_plugin.integration.monitoring.report import summarize
from support import zoo
from support.models import SIZES, convert
from support.runner import error, reference_logprobs, running, served_logprobs
from support.zoo import TOLERANCE

ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
TOKENS = {"image_token_id": 251, "video_token_id": 252, "vision_start_token_id": 253}
TOWER = {"depth": 2, "hidden_size": 64, "num_heads": 2, "out_hidden_size": 128, "patch_size": 4}
QWEN2 = {"fullatt_block_indexes": [1], "window_size": 16}
QWEN3 = {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
QWEN3_TEXT = {"head_dim": 32, "rope_parameters": {**ROPE, "mrope_interleaved": True}}
# The text's and the tower's sizes, what stays unquantized online, and how many layers for their K.
MODELS = {
    # SGLang pads it to whole blocks, as it does the real 3420.
    "padded": ("Qwen2_5_VL", {}, {**QWEN2, "intermediate_size": 220}, "nothing", 0),
    "left out": ("Qwen2_5_VL", {}, {**QWEN2, "intermediate_size": 208}, "visual.*down_proj", 2),
    # SGLang builds this tower without quantization. The real one has 4304.
    "never asked": ("Qwen3VL", QWEN3_TEXT, {**QWEN3, "intermediate_size": 208}, "visual", 0),
}
GRID = torch.tensor([[1, 8, 8]])
PIXELS = torch.randn(64, 3 * 2 * 4 * 4, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def features(model):
    out = model.model.visual(PIXELS, GRID)
    return torch.cat([out.pooler_output, *getattr(out, "deepstack_features", [])], 1)


@pytest.mark.parametrize("serialized", [False, True])
@pytest.mark.parametrize("case", MODELS)
def test_tower_and_text_match(tmp_path, weight_only, case, serialized):
    stem, text, tower, kept, split = MODELS[case]
    model_class = getattr(transformers, f"{stem}ForConditionalGeneration")
    config = model_class.config_class(
        text_config={**SIZES, "rope_parameters": ROPE, **text},
        vision_config={**TOWER, **tower},
        **TOKENS,
    )
    model = zoo.seeded(model_class, config)
    path = zoo.save(model, stem, tmp_path / "bf16", served="float32")
    if serialized:
        path, kept, split = convert(path, tmp_path / "mxfp8"), "visual", 0
    with running(path, quantization="mxfp8", dtype="float32") as runner, torch.no_grad():
        left_out = summarize(runner.model).left_out
        seen, said = runner.model.visual(PIXELS, GRID), served_logprobs(runner)
    want = zoo.rounded(model, kept)
    assert error(seen, features(want)) < TOLERANCE
    assert error(said, reference_logprobs(want)) < TOLERANCE
    assert (error(seen, features(model)) > 100 * TOLERANCE) == (kept != "visual")
    assert len(left_out.get("whose K per rank is no multiple of 32", [])) == split
