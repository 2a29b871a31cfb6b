"""Changes a trainer's model in place so that it computes what the server does, and undoes that."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from uuid import UUID, uuid4

from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from mxfp8_plugin.checkpoint.layer_names import is_row_parallel
from mxfp8_plugin.checkpoint.patterns import ignore_patterns
from mxfp8_plugin.trainer.forwards import Forward, forward_of
from mxfp8_plugin.trainer.projection import Projection, ServedWeight, WeightCache
from mxfp8_plugin.trainer.rounding import check_settings
from mxfp8_plugin.trainer.selection import Matrix, ServerSetup, select


def _slot(module: nn.Module) -> str:
    """The attribute that holds the forward pass. Accelerate's device hooks move it."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def _check_unchanged(matrix: Matrix) -> None:
    module = matrix.module
    forward = getattr(module, _slot(module))
    if isinstance(forward, Forward):
        raise ValueError(f"{matrix.name} is fake-quantized already, or copied from a layer that is")
    if getattr(forward, "__func__", None) is not type(module).forward:
        raise ValueError(f"cannot fake-quantize {matrix.name}: its forward pass has been replaced")


class FakeQuantization:
    """The handle that `fake_quantize` returns. `layers` names the quantized layers, as served."""

    def __init__(
        self, model: nn.Module, layers: Sequence[str], owner: UUID, cache: WeightCache
    ) -> None:
        self.layers = tuple(layers)
        self._model, self._owner, self._cache = model, owner, cache

    def _modules(self) -> Iterator[Any]:
        """These are looked up anew, because PEFT copies some modules within a model."""
        for module in self._model.modules():
            forward = vars(module).get(_slot(module))
            if isinstance(forward, Forward) and forward.owner == self._owner:
                yield module

    def remove(self) -> None:
        """Give the model its own forward pass back. A second call does nothing."""
        for module in self._modules():
            if _slot(module) == "forward":
                del module.forward
            else:
                module._old_forward = type(module).forward.__get__(module)
        self._cache.clear()

    @contextmanager
    def cached(self) -> Iterator[None]:
        """In this context each weight is rounded once per optimizer step, and not in every pass.

        Each rank then holds a whole rounded copy of the quantized weights. Inside the context, only
        a torch optimizer or `load_state_dict` may change them, because other writes can go unseen.
        """
        cache, was_enabled = self._cache, self._cache.enabled
        hooks = [
            module.register_load_state_dict_post_hook(cache.clear) for module in self._modules()
        ]
        hooks.append(register_optimizer_step_post_hook(cache.clear))
        cache.enabled = True
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
            cache.enabled = was_enabled
            cache.clear()


def fake_quantize(
    model: nn.Module,
    *,
    compute: str = "folded",
    ignore: str | Sequence[str] = (),
    tp_size: int = 1,
    ep_size: int = 1,
) -> FakeQuantization:
    """Make the model's forward pass compute what a server in that compute mode does.

    The parameters keep their names and values, and gradients pass straight through the rounding to
    them. Pass the server's MXFP8_IGNORE as `ignore`, its --tp as `tp_size` and its --ep as
    `ep_size`.

    Raises ValueError, and changes nothing, if the server would quantize a layer that is neither an
    `nn.Linear` nor transformers' stacked experts, or if it would quantize none.
    """
    check_settings(compute, tp_size=tp_size, ep_size=ep_size)
    if tp_size % ep_size:
        raise ValueError(f"ep_size {ep_size} must divide tp_size {tp_size}, as in the server")
    setup, cache = ServerSetup(ignore_patterns(ignore), tp_size, ep_size), WeightCache()
    layers = select(model, setup)
    projections: dict[nn.Module, dict[str, Projection]] = defaultdict(dict)
    for matrices in layers.values():
        # The server holds an MoE layer as two weights: the down projections, and the rest.
        weights: dict[bool, list[Matrix]] = defaultdict(list)
        for matrix in matrices:
            _check_unchanged(matrix)
            weights[is_row_parallel(matrix.name)].append(matrix)
        for parts in weights.values():
            served = ServedWeight(parts, setup.shards(parts[0]), compute)
            for matrix in parts:
                projections[matrix.module][matrix.attribute] = Projection(matrix, served, cache)
    owner = uuid4()
    for module, own in projections.items():
        setattr(module, _slot(module), forward_of(module, own, owner))
    return FakeQuantization(model, list(layers), owner, cache)
