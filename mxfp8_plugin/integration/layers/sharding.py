"""Learns from SGLang's own loaders which part of a tensor this rank keeps, and where it goes.

They know every way of splitting a layer, but end in a plain `copy_`, which would cast floats to
FP8 without a scale. So they are run against a stand-in with no memory, and their copies recorded.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class Piece(NamedTuple):
    rows: range  # of the layer's weight, with experts' rows numbered end to end
    values: Tensor  # [len(rows), the layer's width]


class _CopyRecorder(TorchFunctionMode):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.pieces: list[Piece] = []
        self._width = width

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func not in (Tensor.copy_, Tensor.zero_) or not args[0].is_meta:
            return func(*args, **(kwargs or {}))
        self._record(args[0], args[1] if func is Tensor.copy_ else None)
        return args[0]

    def _record(self, target: Tensor, values: Tensor | None) -> None:
        """`values` is None when the loader zeroes the target."""
        row, column = divmod(int(target.storage_offset()), self._width)
        if target.numel() == 0 or (values is None and column > 0):
            return  # padding to the right of a piece, which is added below
        if values is not None and values.shape != target.shape:
            raise ValueError(f"this rank needs {list(target.shape)}, but got {list(values.shape)}")
        if target.ndim == 3:
            for expert, part in enumerate(target):
                self._record(part, None if values is None else values[expert])
            return
        if target.stride() != (self._width, 1) or column > 0:
            raise ValueError("the layer's loader writes something other than whole rows")
        values = torch.zeros(target.shape, device="cpu") if values is None else values
        if values.shape[1] < self._width:
            values = F.pad(values, (0, self._width - values.shape[1]))
        self.pieces.append(Piece(range(row, row + len(values)), values))


def kept_pieces(
    load: Callable[[torch.nn.Parameter, Tensor], None], shape: Sequence[int], tensor: Tensor
) -> list[Piece]:
    """What `load(parameter, tensor)` would copy into a parameter of this shape."""
    stand_in = torch.nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False)
    vars(stand_in).update(output_dim=0, input_dim=1)
    recorder = _CopyRecorder(shape[-1])
    with recorder:
        load(stand_in, tensor)
    return recorder.pieces
