"""Good and bad updates, and a plain model of what they should leave live."""

import re
import shutil

import torch
from safetensors.torch import load_file, save_file

from mxfp8_kernels import quantize
from support.dialects import EXAMPLES


def tensors_of(folder):
    return {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}


def save(folder, tensors, config_from=None):
    folder.mkdir(parents=True, exist_ok=True)
    save_file({n: t.contiguous().clone() for n, t in tensors.items()}, folder / "model.safetensors")
    if config_from is not None:
        shutil.copy(config_from / "config.json", folder)
    return folder


def is_projection(name):
    return name.endswith("_proj.weight")


def random_update(rng, like):
    """Some tensors to send, each as floats or in a dialect, and the values that they stand for."""
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    names = sorted(like) if rng.random() < 0.2 else rng.sample(sorted(like), rng.randint(1, 9))
    sent, values = {}, {}
    for name in names:
        new = (like[name] + 0.05 * torch.randn(like[name].shape, generator=generator)).bfloat16()
        if is_projection(name) and rng.random() < 0.5:
            stored, decoded = EXAMPLES[rng.choice(["mxfp8", "fp8", "quark"])].store(name, new)
            sent.update(stored)
            values[name] = decoded.bfloat16()
        else:
            sent[name], values[name] = new.float() if rng.random() < 0.2 else new, new
    return sent, values


def _set_last(tensor, value):
    tensor = tensor.clone()
    tensor.view(-1)[-1] = value
    return tensor


def _damaged_fp8(name, w, element=None, scale=None):
    q = quantize(w)
    data = q.data if element is None else _set_last(q.data.view(torch.uint8), element)
    scales = q.scales if scale is None else _set_last(q.scales, scale)
    return {name: data.view(q.data.dtype), f"{name}_scale": scales}


# From a weight's name and value, what is sent for it. The last element is the last rank's alone.
DAMAGE = {
    "nan": lambda name, w: {name: _set_last(w, torch.nan)},
    "inf": lambda name, w: {name: _set_last(w, -torch.inf)},
    "short": lambda name, w: {name: w[:-1]},
    "long": lambda name, w: {name: torch.cat([w, w[:1]])},
    "integers": lambda name, w: {name: w.to(torch.int8)},
    "renamed": lambda name, w: {f"module.layers.0.{name}": w},
}
MATRIX_DAMAGE = {
    "narrow": lambda name, w: {name: w[:, :-32]},
    "nan-element": lambda name, w: _damaged_fp8(name, w, element=0x7F),
    "nan-scale": lambda name, w: _damaged_fp8(name, w, scale=255),
    "overflow": lambda name, w: _damaged_fp8(name, w, element=0x7E, scale=254),
    "few-scales": lambda name, w: {name: quantize(w).data, f"{name}_scale": quantize(w).scales[1:]},
}


def spoil(rng, sent, like):
    """Returns the update with one bad tensor, and the name that a refusal must give."""
    name = rng.choice(sorted(like))
    kinds = {**DAMAGE, **(MATRIX_DAMAGE if is_projection(name) else {})}
    others = {n: t for n, t in sent.items() if not n.startswith(name.removesuffix("weight"))}
    return {**others, **kinds[rng.choice(sorted(kinds))](name, like[name])}, re.escape(name)
