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
        target = args[0]
        row, column = divmod(target.storage_offset(), self._width)
        if target.numel() == 0 or (func is Tensor.zero_ and column > 0):
            return target  # padding to the right of a piece, which is added below
        values = args[1] if func is Tensor.copy_ else torch.zeros(target.shape, device="cpu")
        if values.shape != target.shape:
            raise ValueError(f"this rank needs {list(target.shape)}, but got {list(values.shape)}")
        if target.stride() != (self._width, 1) or column > 0:
            raise ValueError("the layer's loader writes something other than whole rows")
        if values.shape[1] < self._width:
            values = F.pad(values, (0, self._width - values.shape[1]))
        self.pieces.append(Piece(range(row, row + len(values)), values))
        return target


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
