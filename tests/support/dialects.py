"""Checkpoints in each dialect, written from the formats' descriptions and not by our converter."""

import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from mxfp8_kernels import quantize

PRODUCED = Path(__file__).parents[1] / "producers" / "fixtures"
# mlx-moe has an affine router, and is tested by itself.
PRODUCERS = sorted({p.name.split(".")[0] for p in PRODUCED.glob("*.decoded.*")} - {"mlx-moe"})


def plain(suffix, scales=lambda s: s):
    def store(name, w):
        q = quantize(w)
        return {
            name: q.data,
            name.replace(".weight", "") + suffix: scales(q.scales),
        }, q.dequantize()

    return store


def coarse(size, suffix, scales, powers_of_two=True):
    def store(name, w):
        n, k = w.shape
        padded = F.pad(w.float(), (0, -k % size, 0, -n % size))
        amax = padded.abs().unflatten(1, (-1, size)).unflatten(0, (-1, size)).amax((1, 3))
        scale = (amax / 448).log2().ceil().exp2() if powers_of_two else amax / 448
        full = torch.kron(scale, torch.ones(size, size))[:n, :k]
        data = (w / full).to(torch.float8_e4m3fn)
        return {
            name: data,
            name.removesuffix(".weight") + suffix: scales(scale),
        }, data.float() * full

    return store


def as_e8m0(scales):
    return scales.view(torch.float8_e8m0fnu)


_MX = {"type": "float", "num_bits": 8, "strategy": "group", "group_size": 32}
_QUARK = {"dtype": "fp8_e4m3", "qscheme": "per_block", "scale_type": "float8_e8m0fnu"}


class Example(NamedTuple):
    dialect: str
    config: dict | None
    store: Callable
    side_file: dict | None = None
    needs_flag: bool = False


EXAMPLES = {
    "mxfp8": Example(
        "mxfp8",
        {"quant_method": "mxfp8", "modules_to_not_convert": ["lm_head", "mlp.gate"]},
        plain(".weight_scale_inv"),
    ),
    "fp8": Example(
        "fp8 1x32",
        {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [1, 32]},
        plain(".weight_scale_inv", lambda s: (s.float() - 127).exp2()),
    ),
    "modelopt-side-file": Example(
        "modelopt",
        None,
        plain(".weight_scale"),
        {"quantization": {"quant_algo": "MXFP8", "exclude_modules": ["lm_head", "*mlp.gate"]}},
    ),
    "modelopt-mixed": Example(
        "modelopt",
        {
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {"model.layers": {"quant_algo": "MXFP8"}},
        },
        plain(".weight_scale_inv"),
    ),
    "compressed-tensors": Example(
        "compressed-tensors",
        {
            "quant_method": "compressed-tensors",
            "format": "mixed-precision",
            "ignore": ["lm_head", r"re:.*mlp\.gate$"],
            "config_groups": {
                "any name": {
                    "format": "mxfp8-quantized",
                    "targets": ["Linear"],
                    "weights": _MX,
                    "input_activations": _MX,
                }
            },
        },
        plain(".weight_scale"),
    ),
    "quark": Example(
        "quark",
        {
            "quant_method": "quark",
            "exclude": ["lm_head", "*.gate"],
            "global_quant_config": {
                "weight": {**_QUARK, "block_size": [1, 32]},
                "input_tensors": {"dtype": "fp8_e4m3", "is_dynamic": True},
            },
        },
        plain(".weight_scale", as_e8m0),
    ),
    "blocks-128": Example(
        "fp8 128x128",
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        coarse(128, ".weight_scale_inv", lambda s: s),
        needs_flag=True,
    ),
    "blocks-32": Example(
        "fp8 32x32",
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]},
        coarse(32, ".scale", lambda s: s.to(torch.float8_e8m0fnu)),
        needs_flag=True,
    ),
}


def in_blocks(size):
    """Block FP8 whose scales are no powers of two. A stack is taken as it is laid out."""
    one_matrix = coarse(size, ".weight_scale_inv", lambda s: s, powers_of_two=False)

    def store(name, w):
        if w.ndim == 2:
            return one_matrix(name, w)
        stored, values = zip(*(one_matrix(name, expert) for expert in w), strict=True)
        data, scales = (torch.stack(part) for part in zip(*map(dict.values, stored), strict=True))
        return {name: data, f"{name}_scale_inv": scales}, torch.stack(values)

    config = {"quant_method": "fp8", "weight_block_size": [size, size]}
    return EXAMPLES["blocks-128"]._replace(config=config, store=store)


def edit_json(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)


def write(source, folder, example, only=r"_proj\.weight$"):
    """Store `source` in a dialect. Returns each quantized weight's values."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    values = {}

    def quantize_some(tensors):
        for name in [name for name in tensors if re.search(only, name)]:
            stored, values[name] = example.store(name, tensors.pop(name))
            tensors.update(stored)

    edit_tensors(folder, quantize_some)
    if example.config:
        edit_json(folder / "config.json", lambda c: c.update(quantization_config=example.config))
    if example.side_file:
        (folder / "hf_quant_config.json").write_text(json.dumps(example.side_file))
    return values


def stack_experts(folder, scale_suffix=None):
    """Turn per-expert tensors into gate_up_proj and down_proj, with scales if there is a suffix."""

    def stack(tensors):
        for parent in {name.split(".experts.")[0] for name in tensors if ".experts." in name}:
            count = sum(
                bool(re.fullmatch(rf"{parent}\.experts\.\d+\.up_proj\.weight", n)) for n in tensors
            )
            kinds = {"weight": ""} | ({"weight_scale_inv": scale_suffix} if scale_suffix else {})
            for kind, suffix in kinds.items():
                gate, up, down = (
                    torch.stack(
                        [tensors.pop(f"{parent}.experts.{e}.{p}_proj.{kind}") for e in range(count)]
                    )
                    for p in ("gate", "up", "down")
                )
                tensors[f"{parent}.experts.gate_up_proj{suffix}"] = torch.cat([gate, up], dim=1)
                tensors[f"{parent}.experts.down_proj{suffix}"] = down

    edit_tensors(folder, stack)


def shard(folder):
    """Scales in one file and weights in another, with an index."""
    tensors = load_file(folder / "model.safetensors")
    weight_map = {name: f"model-{1 if 'scale' in name else 2}.safetensors" for name in tensors}
    for file in set(weight_map.values()):
        save_file({n: t for n, t in tensors.items() if weight_map[n] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
