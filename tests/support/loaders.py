"""Custom weight loaders, which run inside the server under test."""

import json
import os
from pathlib import Path

import psutil
import torch
from torch.utils._python_dispatch import _disable_current_modes

_LOADERS = ("polite", "raw", "probe", "poison", "let_sglang_compare")
NAMES = [f"support.loaders.{name}" for name in _LOADERS]
AS_JSON = json.dumps(NAMES)  # for launchers.py


def polite(model, tensors):
    for item in tensors:
        model.load_weights([item])


def raw(model, tensors):
    for name, tensor in tensors:
        model.get_parameter(name).data.zero_().copy_(tensor)


def probe(model, _):
    process = psutil.Process()
    state = {
        "addresses": [p.data_ptr() for p in model.parameters()],
        "gpu": torch.cuda.memory_reserved(),
        "host": process.memory_info().rss,
        "files": process.num_fds(),
    }
    Path(f"probe-{os.getpid()}.json").write_text(json.dumps(state))


def poison(model, _):
    """What released memory may hold when it comes back, but for the scales that we restore."""
    with _disable_current_modes():
        for name, parameter in model.named_parameters():
            if not name.endswith((".k_scale", ".v_scale")):
                parameter.data.view(-1).view(torch.uint8).fill_(0xFF)


def let_sglang_compare(model, _):
    """SGLang's weight checker moves every tensor to a GPU."""
    if not torch.cuda.is_available():
        torch.Tensor.cuda = lambda tensor: tensor
