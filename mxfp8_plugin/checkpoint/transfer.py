"""Moving weights through the host quickly, in pieces of bounded size."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Elements handled at a time. This bounds the work space, whatever the size of the tensor.
_CHUNK = {"cpu": 1 << 19, "cuda": 1 << 24, "xpu": 1 << 24}
WORK_SPACE_BYTES = 3 * _CHUNK["cuda"]  # a chunk quantized, and folded
_MOST_THREADS = 12  # more do not move memory faster
_SMALLEST_STAGED_BYTES = 1 << 20
_STAGED_BYTES = 1 << 23  # at a time


def row_chunks(rows: int, k: int, device: torch.device, together: int = 1) -> Iterator[slice]:
    step = together * max(1, _CHUNK[device.type] // max(1, k * together))
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


@contextmanager
def host_threads(ranks: int) -> Iterator[None]:
    """A GPU worker keeps torch to one thread. Give it its share of the cores for a while."""
    before = torch.get_num_threads()
    torch.set_num_threads(max(before, min(_MOST_THREADS, len(os.sched_getaffinity(0)) // ranks)))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`. The driver stages pageable memory on one thread; torch can use more."""
    if not _is_worth_staging(tensor, device):
        return tensor.to(device)
    return _copy_staged(torch.empty(tensor.shape, dtype=tensor.dtype, device=device), tensor)


def _is_worth_staging(tensor: Tensor, device: torch.device) -> bool:
    large = tensor.is_cpu and tensor.ndim > 1 and tensor.nbytes >= _SMALLEST_STAGED_BYTES
    return large and device.type == "cuda" and torch.get_num_threads() > 1


def _copy_staged(out: Tensor, tensor: Tensor) -> Tensor:
    step = max(1, _STAGED_BYTES // tensor[0].nbytes)
    for place, part in zip(out.split(step), tensor.split(step), strict=True):
        staged = torch.empty(part.shape, dtype=part.dtype, device="cpu", pin_memory=True)
        place.copy_(staged.copy_(part), non_blocking=True)
    return out


class StagedCopies(TorchFunctionMode):
    """Meanwhile, other code's `copy_` from the host is as quick as `upload`."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.copy_ and len(args) == 2 and type(args[1]) is Tensor:
            out, tensor = args
            if out.shape == tensor.shape and _is_worth_staging(tensor, out.device):
                return _copy_staged(out, tensor)
        return func(*args, **(kwargs or {}))


def upload_block_starts(tensor: Tensor, device: torch.device) -> Tensor:
    """The first four elements of each block of 32 in a host matrix, as [rows, blocks, 4]."""
    starts = tensor.unflatten(1, (-1, 32))[..., :4]
    word = {1: torch.int32, 2: torch.int64}.get(tensor.itemsize)
    is_aligned = tensor.stride(1) == 1 and not (tensor.stride(0) % 4 or tensor.storage_offset() % 4)
    # As one word, the four are copied in one step.
    source = starts.view(word) if word is not None and is_aligned else starts
    pinned = device.type == "cuda"
    staged = torch.empty(source.shape, dtype=source.dtype, device="cpu", pin_memory=pinned)
    return staged.copy_(source).view(tensor.dtype).to(device, non_blocking=pinned)
