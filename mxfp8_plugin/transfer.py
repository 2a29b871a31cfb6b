"""Moving weights through the host quickly, in pieces of bounded size."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

# Elements handled at a time. This bounds the work space, whatever the size of the tensor.
_CHUNK = {"cpu": 1 << 19, "cuda": 1 << 24, "xpu": 1 << 24}
WORK_SPACE_BYTES = 3 * _CHUNK["cuda"]  # a chunk quantized, and folded
_MOST_THREADS = 8  # more do not move memory faster
_SMALLEST_STAGED_BYTES = 1 << 20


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
    large = tensor.is_cpu and tensor.ndim > 1 and tensor.nbytes >= _SMALLEST_STAGED_BYTES
    if not large or device.type != "cuda" or torch.get_num_threads() == 1:
        return tensor.to(device)
    out = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    for rows in row_chunks(len(tensor), 2 * tensor[0].nbytes, device):
        staged = torch.empty(out[rows].shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        out[rows].copy_(staged.copy_(tensor[rows]), non_blocking=True)
    return out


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
