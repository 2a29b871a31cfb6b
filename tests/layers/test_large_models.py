"""The large published models at full size on the meta device, and MiniMax-M3's own format."""

import json
import re
from collections import Counter

import pytest
import torch
import transformers

from mxfp8_kernels.core import device
from mxfp8_plugin.checkpoint.files import Entry
from mxfp8_plugin.checkpoint.layer_names import in_tower, served_as
from mxfp8_plugin.checkpoint.manifest import Manifest, Matrix
from mxfp8_plugin.checkpoint.patterns import Patterns
from mxfp8_plugin.policy.stored import decide_layers
from support import dialects, more_models, zoo
from support.layers import built_model, load, loaded_model, served_weights, update
from support.updates import tensors_of

LATENT = {
    key: zoo.KINDS["deepseek_v3"].sizes[key]
    for key in ("scoring_func", "topk_method", "moe_layer_freq", "rope_parameters")
}
# transformers' defaults are the sizes of a published model. These are the changes to them.
FULL_SIZE = {
    "minimax_m3_vl": {
        "text_config": {
            "mlp_layer_types": ["dense"] * 3 + ["sparse"] * 57,
            "layer_types": ["full_attention"] * 3 + ["minimax_m3_sparse"] * 57,
        }
    },
    **dict.fromkeys(("deepseek_v32", "glm5"), LATENT),
    "kimi_k25": {"text_config": LATENT},
    "qwen3_5": {"text_config": {"rope_parameters": more_models.ROPE}},
    "qwen3_5_moe": {"text_config": {"rope_parameters": more_models.ROPE}},
    "gemma4": {"vision_config": {}},
    **{name: {} for name in ("deepseek_v4", "kimi_linear", "qwen3_next", "llama4")},
}


def share_in_8_bits(parameters):
    """Of (name, elements, whether quantized), outside embeddings, heads and towers."""
    sizes = Counter()
    for name, elements, is_quantized in parameters:
        if not in_tower(name) and not re.search("embed|lm_head|patch_merge", name):
            sizes[is_quantized] += elements
    assert sizes.total() > 2e9
    return sizes[True] / sizes.total()


@pytest.mark.parametrize("name", FULL_SIZE)
def test_at_full_size_nearly_every_weight_has_8_bits(tmp_path, monkeypatch, name):
    model_class = getattr(transformers, more_models.MORE[name][0])
    sizes = json.loads(json.dumps(FULL_SIZE[name]))
    config = model_class.config_class(**sizes, architectures=[model_class.__name__])
    with torch.device("meta"):
        shapes = {key: tensor.shape for key, tensor in model_class(config).state_dict().items()}
    config.save_pretrained(tmp_path)
    dialects.edit_json(tmp_path / "config.json", more_models.as_published)

    entries = (Entry(key, torch.bfloat16, shape, tmp_path, 0) for key, shape in shapes.items())
    matrices = [Matrix(entry.name, entry) for entry in entries if len(entry.shape) in (2, 3)]
    decided = decide_layers(Manifest(tmp_path, None, config.to_dict(), {}, matrices), Patterns())
    chosen = {matrix.name for matrix in matrices if decided[served_as(matrix.module)].quantized}
    converted = share_in_8_bits((key, s.numel(), key in chosen) for key, s in shapes.items())

    monkeypatch.setattr(device, "describe", lambda _: device.imagine("cpu"))
    flags = {"quantization": "mxfp8", "dtype": "bfloat16", **more_models.flags(name)}
    with more_models.buildable(), built_model(tmp_path, **flags) as model:
        served = [(key, p) for key, p in model.named_parameters() if not key.endswith("_mxfp8")]
    online = share_in_8_bits((key, p.numel(), p.itemsize == 1) for key, p in served)
    assert min(online, converted) >= 0.97


def test_minimax_m3_serves_and_reloads_what_its_makers_quantize(tmp_path, weight_only):
    name, flags = "minimax_m3_vl", more_models.flags("minimax_m3_vl")
    source = more_models.save(more_models.build(name), name, tmp_path / "bf16")
    ignored = [
        "lm_head",
        "model.embed_tokens",
        "language_model.model.layers.1.block_sparse_moe.gate",
    ]
    ignored += ["vision_tower", "multi_modal_projector", "patch_merge_mlp"]
    config = {"quant_method": "mxfp8", "weight_block_size": [1, 32], "ignored_layers": ignored}
    example = dialects.EXAMPLES["mxfp8"]._replace(config=config)
    dialects.write(source, tmp_path / "mxfp8", example, r"^language_model.*(_proj|\.w\d)\.weight")
    with more_models.buildable():
        want, quantized = load(source, quantization="mxfp8", **flags)
        for load_format in ("auto", "dummy"):
            with loaded_model(tmp_path / "mxfp8", load_format, **flags) as model:
                if load_format == "dummy":
                    update(model, tensors_of(tmp_path / "mxfp8"))
                got, layers = served_weights(model)
            assert layers == quantized
            assert [key for key in want if not torch.equal(got[key], want[key])] == []
