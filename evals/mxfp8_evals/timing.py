"""Kernel times as a model sees them: replayed from a CUDA graph, with weights that L2 has lost."""

import statistics
from collections.abc import Callable, Sequence
from functools import cache

import torch

COLD_BYTES = 200 << 20


def copies_needed(bytes_read: int) -> int:
    """How many copies of a weight to rotate through, if one call reads this much of it."""
    return max(2, -(-COLD_BYTES // bytes_read))


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def microseconds(calls: Sequence[Callable[[], object]], replays: int = 5) -> float:
    """The median time of one call, when all of `calls` run in turn."""
    graph = torch.cuda.CUDAGraph()
    # Not `torch.cuda.graph`, which collects garbage and empties the allocator's cache every time.
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream()):
        calls[0]()
        torch.cuda.synchronize()
        graph.capture_begin()
        for call in calls:
            call()
        graph.capture_end()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    times = [marks[i].elapsed_time(marks[i + 1]) for i in range(replays)]
    del graph
    if torch.cuda.memory_reserved() > torch.cuda.mem_get_info()[0]:
        torch.cuda.empty_cache()  # dead graphs' pools are not freed while the next one captures
    return float(statistics.median(times)) * 1000 / len(calls)
