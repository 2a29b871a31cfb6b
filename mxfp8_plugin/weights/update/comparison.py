"""Compares the served weights with a checkpoint, by a dry run that compares each skipped write."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from mxfp8_plugin.checkpoint.transfer import row_chunks
from mxfp8_plugin.weights.live import LiveWeight
from mxfp8_plugin.weights.update.dry_run import DryRun, NamedTensors, memory_of


class _Write(NamedTuple):
    name: str
    target: Tensor
    values: Tensor


def _moved(view: Tensor, storage: torch.UntypedStorage) -> Tensor:
    """The same view of another storage."""
    return view.new_empty(0).set_(storage, view.storage_offset(), view.shape, view.stride())


class Comparison(DryRun):
    def __init__(self, model: nn.Module, tensors: NamedTensors) -> None:
        super().__init__(model, tensors)
        self._packed_different: list[str] = []
        # By storage and then by view: the last write to it, if that differs from the model.
        self._plain_different: dict[int, dict[object, _Write]] = defaultdict(dict)

    @property
    def different(self) -> list[str]:
        plain = (write for writes in self._plain_different.values() for write in writes.values())
        return [*self._packed_different, *(write.name for write in plain)]

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        """Make a read of a skipped write's target return the values that were to be written.

        Some loaders, such as Mamba's and DeepSeek-V4's, write a weight, read it or parts of it
        back, and store a function of it.
        """
        if not (func.is_view or func._schema.is_mutable):
            args = tree_map_only(Tensor, self._as_written, args)
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _as_written(self, tensor: Tensor) -> Tensor:
        if not (writes := self._plain_different.get(memory_of(tensor))):
            return tensor
        storage = tensor.untyped_storage().clone()
        for _, target, values in writes.values():
            _moved(target, storage).copy_(values.reshape(target.shape))
        return _moved(tensor, storage)

    def _packed_write(self, live: LiveWeight, name: str, rows: range, values: Tensor) -> None:
        if not live.holds(name, rows, values):
            self._packed_different.append(self._note_read([values]) or name)

    def _plain_write(self, name: str, target: Tensor, values: Tensor) -> None:
        writes = self._plain_different[memory_of(target)]
        view = target.data_ptr(), target.shape, target.stride()
        write = _Write(writes.pop(view).name if view in writes else name, target, values)
        if values.shape != target.shape or target.ndim == 0:
            target, values = target.reshape(-1), values.reshape(-1)
        for rows in row_chunks(len(target), target[:1].numel(), target.device):
            if not torch.equal(target[rows], torch.empty_like(target[rows]).copy_(values[rows])):
                writes[view] = write
                return

    def _is_protected(self, memory: int) -> bool:
        return memory in self._names

    def absent_scales(self) -> list[str]:
        """The KV-cache scales that the checkpoint lacks and that are not at their default of 1."""
        scales = ((n, p) for n, p in self._model.named_parameters() if n.endswith("_scale"))
        unwritten = ((n, p) for n, p in scales if p.numel() == 1 and n not in self.writes.runs)
        return [name for name, scale in unwritten if scale.item() != 1]
