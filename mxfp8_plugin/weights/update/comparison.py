"""Compares the served weights with a checkpoint, by a dry run that compares each skipped write."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mxfp8_plugin.checkpoint.transfer import row_chunks
from mxfp8_plugin.weights.live import LiveWeight
from mxfp8_plugin.weights.update.dry_run import DryRun, NamedTensors


def _place(tensor: Tensor) -> tuple[object, ...] | None:
    """A key for the exact memory that a view covers, or None for a tensor subclass."""
    plain = type(tensor) in (Tensor, nn.Parameter)
    return (tensor.data_ptr(), tensor.shape, tensor.stride()) if plain else None


class Comparison(DryRun):
    def __init__(self, model: nn.Module, tensors: NamedTensors) -> None:
        super().__init__(model, tensors)
        self._packed_different: list[str] = []
        # For each `_place` whose last write differs from the model: that write's name and values.
        self._plain_different: dict[object, tuple[str, Tensor]] = {}

    @property
    def different(self) -> list[str]:
        return [*self._packed_different, *(name for name, _ in self._plain_different.values())]

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        """Make a read of a skipped write's target return the values that were to be written.

        Some loaders, such as Mamba's, write a weight, read it back, and store a function of it.
        """
        if self._plain_different and not (func.is_view or func._schema.is_mutable):
            args = [self._as_written(arg) if isinstance(arg, Tensor) else arg for arg in args]
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _as_written(self, tensor: Tensor) -> Tensor:
        if (write := self._plain_different.get(_place(tensor))) is None:
            return tensor
        return torch.empty_like(tensor).copy_(write[1].reshape(tensor.shape))

    def _packed_write(self, live: LiveWeight, name: str, rows: range, values: Tensor) -> None:
        if not live.holds(name, rows, values):
            self._packed_different.append(self._note_read([values]) or name)

    def _plain_write(self, name: str, target: Tensor, values: Tensor) -> None:
        place = _place(target)
        name, _ = self._plain_different.pop(place, (name, None))
        if values.shape != target.shape or target.ndim == 0:
            target, values = target.reshape(-1), values.reshape(-1)
        for rows in row_chunks(len(target), target[:1].numel(), target.device):
            if not torch.equal(target[rows], torch.empty_like(target[rows]).copy_(values[rows])):
                self._plain_different[place] = name, values
                return

    def _is_protected(self, memory: int) -> bool:
        return memory in self._names

    def absent_scales(self) -> list[str]:
        """The KV-cache scales that the checkpoint lacks and that are not at their default of 1."""
        scales = ((n, p) for n, p in self._model.named_parameters() if n.endswith("_scale"))
        unwritten = ((n, p) for n, p in scales if p.numel() == 1 and n not in self.writes.runs)
        return [name for name, scale in unwritten if scale.item() != 1]
