"""Values that a model makes as it is built. No checkpoint holds them, so no update restores them.

Llama 4's QK norm has such a weight. Dummy weights overwrite them, and released memory loses them.
"""

import torch
from torch import Tensor, UntypedStorage, nn

from mxfp8_plugin.weights.update.writes import is_optional

_LARGEST_BYTES = 1 << 20  # larger tensors are computed from weights, as each update does again

Backup = list[tuple[UntypedStorage, UntypedStorage]]


def initial_vectors(model: nn.Module) -> dict[str, Tensor]:
    """What each vector parameter of a newly built model should hold if no checkpoint has it."""
    return {
        # torch builds a bias with random values.
        name: torch.zeros_like(p, device="cpu") if name.endswith("bias") else p.data.cpu().clone()
        for name, p in model.named_parameters()
        if p.ndim < 2 and not is_optional(name, p)
    }


def reset_vectors(model: nn.Module, initial: dict[str, Tensor]) -> None:
    """Replace dummy values before the first update writes. Empties `initial`, so it acts once."""
    for name, parameter in model.named_parameters() if initial else ():
        # Any but a constant fill may be `torch.empty`'s, and give NaN until its own update comes.
        if (values := initial.get(name)) is not None and (values == values.flatten()[0]).all():
            parameter.data.copy_(values)
    initial.clear()


def back_up(model: nn.Module) -> Backup:
    """Copy the vector parameters and small plain tensors to the host. SGLang saves only buffers."""
    tensors = [v for module in model.modules() for v in vars(module).values() if type(v) is Tensor]
    tensors += [parameter for parameter in model.parameters() if parameter.ndim < 2]
    storages = (tensor.untyped_storage() for tensor in tensors if not tensor.is_meta)
    small = (storage for storage in storages if 0 < storage.nbytes() <= _LARGEST_BYTES)
    return [(own, UntypedStorage(own.nbytes(), device="cpu").copy_(own)) for own in small]


def restore(backup: Backup) -> None:
    for own, copy in backup:
        own.copy_(copy)
