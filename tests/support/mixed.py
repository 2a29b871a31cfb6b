"""MXFP8 checkpoints with 4-bit routed experts, packed and unpacked by compressed-tensors."""

import json
import re
import shutil

from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file

_ROUTED = r".*\.experts\.\d+\."
_PRESETS = {
    "MXFP8": ("MXFP8A16", "mxfp8-quantized"),
    "MXFP4": ("MXFP4A16", "mxfp4-pack-quantized"),
    "INT4": ("W4A16", "pack-quantized"),
}


def _scheme(name, target, group):
    preset, stored_as = _PRESETS[name]
    scheme = preset_name_to_scheme(preset, [target])
    scheme.format, scheme.weights.group_size = stored_as, group if name == "INT4" else 32
    return scheme


def _compressed(w, scheme):
    """The stored tensors, and their values in float32."""
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    bounds = w.unflatten(1, (-1, scheme.weights.group_size)).aminmax(dim=2)
    scales, zeros = calculate_qparams(*bounds, scheme.weights)
    given = {"weight": w, "weight_scale": scales, "weight_zero_point": zeros}
    stored = compressor.compress(given, scheme)
    exact = {k: v.float() if "scale" in k and v.itemsize == 2 else v for k, v in stored.items()}
    return stored, compressor.decompress(exact, scheme)["weight"].float()


def mixed_checkpoint(source, folder, experts, group=64, routed=_ROUTED):
    """Writes it into `folder`, and returns a folder with the same values in float32."""
    schemes = {
        "rest": _scheme("MXFP8", "Linear", 32),
        "routed": _scheme(experts, f"re:{routed}", group),
    }
    stored, decoded = {}, {}
    for name, tensor in load_file(source / "model.safetensors").items():
        if not re.search(r"_proj(_with_mqa)?\.weight$", name) or "kv_b_proj" in name:
            stored[name], decoded[name] = tensor, tensor.float()
            continue
        scheme = schemes["routed" if re.match(routed, name) else "rest"]
        parts, decoded[name] = _compressed(tensor, scheme)
        stored.update({name.removesuffix("weight") + key: part for key, part in parts.items()})
    plain = shutil.copytree(source, folder.with_name(f"{folder.name}-decoded"))
    save_file(decoded, plain / "model.safetensors")
    save_file(stored, shutil.copytree(source, folder) / "model.safetensors")
    declared = QuantizationConfig(config_groups=schemes, format="mixed-precision")
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = declared.model_dump(mode="json")
    (folder / "config.json").write_text(json.dumps(config))
    return plain
