"""Times kernels as a served model runs them: from a CUDA graph, with weights that are not in L2."""

import multiprocessing
import os
import statistics
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from typing import Any, TypeVar

import torch

from mxfp8_kernels.core import device
from mxfp8_kernels.core.device import Device

T = TypeVar("T")

COLD_BYTES = 200 << 20
SKEW = 0.3  # the standard deviation of each expert's router bias; a token's logits have 1
GPU = torch.device("cuda", 0)


def gpu_with_fp8() -> Device:
    if not torch.cuda.is_available():
        raise ValueError("this needs an NVIDIA GPU, and torch sees none")
    gpu = device.describe(GPU)
    if gpu.sm < 89:
        raise ValueError(f"this is for folded compute, which needs SM89 or newer, not {gpu}")
    return gpu


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=GPU)


def skewed_routes(
    tokens: int, experts: int, top_k: int, skew: float = SKEW
) -> tuple[torch.Tensor, torch.Tensor]:
    """Top-k weights and ids from a router that favours some experts, as trained routers do."""
    top = (random(tokens, experts).float() + skew * random(experts)).topk(top_k)
    return top.values.softmax(-1), top.indices.int()


def worst_row_error(got: torch.Tensor, want: torch.Tensor) -> float:
    """The largest relative L2 error of any row, or NaN if a row has a NaN."""
    return float(((got.float() - want).norm(dim=1) / want.norm(dim=1)).max())


def compile_in_parallel(run: Callable[[Any], object], jobs: Sequence[Any]) -> None:
    """Fill the compilers' disk caches by running each job once in some other process."""
    room = torch.cuda.mem_get_info()[0] // (4 << 30)
    workers = min(12, len(os.sched_getaffinity(0)), len(jobs), room)
    if workers > 1:
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            try:
                list(pool.map(run, jobs))
            finally:
                pool.shutdown(cancel_futures=True)


def copies_needed(bytes_read: int) -> int:
    """How many copies of a weight to rotate through so that L2 is cold for every call."""
    return max(2, -(-COLD_BYTES // bytes_read))


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def fairly(variants: Mapping[T, Sequence[Callable[[], object]]], rounds: int = 3) -> dict[T, float]:
    """The median `microseconds` of each variant. They take turns, as a GPU slows while it warms."""
    turns = [{name: microseconds(calls) for name, calls in variants.items()} for _ in range(rounds)]
    return {name: statistics.median(turn[name] for turn in turns) for name in variants}


def microseconds(calls: Sequence[Callable[[], object]], replays: int = 5) -> float:
    """The median time of one call, when all of `calls` run in turn."""
    graph = torch.cuda.CUDAGraph()
    # This avoids `torch.cuda.graph`, which collects garbage and empties the allocator's cache on
    # every capture.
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
        torch.cuda.empty_cache()  # the allocator cannot free old graphs' pools during a capture
    return float(statistics.median(times)) * 1000 / len(calls)
