"""Fast host-to-device copies of weights, in chunks of bounded size."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Elements processed at a time, which bounds the temporary memory for a tensor of any size.
_CHUNK = {"cpu": 1 << 19, "cuda": 1 << 24, "xpu": 1 << 24}
WORK_SPACE_BYTES = 3 * _CHUNK["cuda"]  # room for a chunk's quantized and folded copies
_MAX_THREADS = 12  # more threads do not copy faster
_MIN_STAGED_BYTES = 1 << 20
_STAGED_BYTES = 1 << 23  # the size of each pinned buffer


def row_chunks(rows: int, k: int, device: torch.device, together: int = 1) -> Iterator[slice]:
    """Split `rows` rows of `k` elements into chunks, each a multiple of `together` rows."""
    step = together * max(1, _CHUNK[device.type] // max(1, k * together))
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


@contextmanager
def host_threads(ranks: int) -> Iterator[None]:
    """Raise torch's CPU thread count to this rank's share of the cores, within the context.

    SGLang limits a GPU worker to one thread, which makes copies in host memory slow.
    """
    before = torch.get_num_threads()
    torch.set_num_threads(max(before, min(_MAX_THREADS, len(os.sched_getaffinity(0)) // ranks)))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Like `tensor.to(device)`, but faster for large tensors in pageable memory.

    The CUDA driver copies pageable memory to a pinned buffer on one thread. Here torch makes that
    copy, on all of its threads.
    """
    if not _is_worth_staging(tensor, device):
        return tensor.to(device)
    return _copy_staged(torch.empty(tensor.shape, dtype=tensor.dtype, device=device), tensor)


def _is_worth_staging(tensor: Tensor, device: torch.device) -> bool:
    large = tensor.is_cpu and tensor.ndim > 1 and tensor.nbytes >= _MIN_STAGED_BYTES
    return large and device.type == "cuda" and torch.get_num_threads() > 1


def _copy_staged(out: Tensor, tensor: Tensor) -> Tensor:
    step = max(1, _STAGED_BYTES // tensor[0].nbytes)
    for place, part in zip(out.split(step), tensor.split(step), strict=True):
        staged = torch.empty(part.shape, dtype=part.dtype, device="cpu", pin_memory=True)
        place.copy_(staged.copy_(part), non_blocking=True)
    return out


class StagedCopies(TorchFunctionMode):
    """Within this mode, any host-to-device `copy_` goes through pinned memory as in `upload`."""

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
    # Viewing the four elements as one integer makes the strided copy a single move per block.
    source = starts.view(word) if word is not None and is_aligned else starts
    pinned = device.type == "cuda"
    staged = torch.empty(source.shape, dtype=source.dtype, device="cpu", pin_memory=pinned)
    return staged.copy_(source).view(tensor.dtype).to(device, non_blocking=pinned)
