"""Times candidate tiles of one GEMM, together with its activation quantizer and with L2 cold."""

from collections.abc import Callable, Iterator
from dataclasses import astuple
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxfp8_evals.common.models import Experts
from mxfp8_evals.common.timing import (
    GPU,
    copies_needed,
    fairly,
    microseconds,
    random,
    skewed_routes,
    worst_row_error,
)
from mxfp8_kernels import PackedTensor, pack, quantize
from mxfp8_kernels.backends.hopper import cublas_gemm
from mxfp8_kernels.core import device
from mxfp8_kernels.core.operands import SWIGLU, Operand, Projection, Routing
from mxfp8_kernels.cuda.hopper import dense as cuda
from mxfp8_kernels.cuda.hopper.rows import quantize_rows
from mxfp8_kernels.tiles import cost_model, hopper_dense, selection, tables
from mxfp8_kernels.tiles.hopper_dense import HopperTile, W8A16Tile
from mxfp8_kernels.tiles.tables import Entry, Tile
from mxfp8_kernels.triton.activations import prepare
from mxfp8_kernels.triton.dense import dense_gemm
from mxfp8_kernels.triton.grouped import grouped_gemm
from mxfp8_kernels.triton.routing import route

_CUDA_ROWS = (8, 16, 32, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1280, 1536, 2048, 4096, 8192)
ROWS = {
    "cuda": _CUDA_ROWS,
    "layer": _CUDA_ROWS,
    "weight-only": _CUDA_ROWS,
    "dense": (8, 16, 32, 64, 128, 256, 512, 1024, 2048, 8192),
    "grouped": (0, 2, 4, 8, 16, 32, 64, 128, 512),  # per expert
}
# Launching cuBLAS costs the host more than launching our kernels, so it must win by this factor.
_LIBRARY_MARGIN = 1.02
_FINALISTS = 4

# Runs the GEMM on one copy of the weight with the given tile, or with cuBLAS if the tile is None.
Call = Callable[[Any], Tensor]


class Search(NamedTuple):
    entry: Entry
    microseconds: float
    before: float  # microseconds with the tile that was in use before tuning
    times: dict[Any, float]  # microseconds of every tile that was tried


def triton_candidates(op: str, rows: int, k: int) -> Iterator[Tile]:
    most = rows if op == "dense" else 4 * rows  # a skewed router gives some experts more
    depths = (3, 4, 6, 8) if op == "dense" else (2, 3, 4, 6)
    tiles = [
        Tile(m, n, block_k, 4, stages, True)
        for m, n, block_k, stages in product((16, 32, 64), (64, 128), (128, 256), depths)
        if m <= max(16, most) and rows <= 8 * m
    ]
    wide = [(64, 64, 4), (64, 128, 4), (128, 64, 4), (128, 128, 4), (128, 128, 8), (128, 256, 8)]
    tiles += [
        Tile(m, n, block_k, warps, stages, False)
        for (m, n, warps), block_k, stages in product([*wide, (256, 128, 8)], (128, 256), (3, 4, 5))
        if m <= most and rows <= 64 * m
    ]
    return (tile for tile in tiles if selection.fit(tile, device.describe(GPU), k) == tile)


def cuda_candidates(
    rows: int, n: int, k: int, gated: bool = False, kind: type[HopperTile] = HopperTile
) -> list[HopperTile]:
    """The tiles that the cost model expects to be near the fastest, best first."""
    gpu = device.describe(GPU)
    model = tables.cost_model_for(gpu)
    guess = {
        tile: cost_model.predicted_microseconds(model, gpu, tile, rows, n, k)
        for tile in hopper_dense.candidates(gpu, rows, n, k, gated, kind)
    }
    limit = min(guess.values()) * (1.5 if rows <= 1024 else 1.2)
    return [tile for tile in sorted(guess, key=guess.__getitem__)[:60] if guess[tile] <= limit]


def _run_cuda(x: Tensor, weight: PackedTensor, tile: HopperTile | None) -> Tensor:
    if tile is None:
        return cublas_gemm(quantize_rows(x), weight, None, x.dtype)
    return cuda.dense_gemm(quantize_rows(x), weight, None, x.dtype, tile)


def _run_w8a16(x: Tensor, weight: PackedTensor, tile: HopperTile) -> Tensor:
    return cuda.dense_gemm(Operand(x, None), weight, None, x.dtype, tile)


def _run_dense(x: Tensor, weight: PackedTensor, tile: Tile | None) -> Tensor:
    if tile is None:
        return cublas_gemm(prepare(x, "folded"), weight, None, x.dtype)
    split = selection.folded_split(tile, device.describe(GPU), len(x), *weight.shape)
    return dense_gemm(prepare(x, "folded"), weight, None, x.dtype, tile, split)


def _run_grouped(x: Tensor, routing: Routing, projection: Projection, tile: Tile) -> Tensor:
    return grouped_gemm(prepare(x, "folded"), projection, routing, x.dtype, tile)


def _expert_calls(
    experts: Experts, tokens: int, first: bool, weights: list[PackedTensor]
) -> list[Call]:
    ids = skewed_routes(tokens, experts.number, experts.top_k)[1]
    x = random(tokens if first else ids.numel(), weights[0].shape[2])
    routing = route(ids, experts.number)
    projections = (
        Projection(w, None, "first", SWIGLU) if first else Projection(w, None, "second")
        for w in weights
    )
    return [partial(_run_grouped, x, routing, projection) for projection in projections]


def random_weights(copies: int, *shape: int, w8a16: bool = False) -> list[PackedTensor]:
    plan = ("weight-only", "cuda-a16") if w8a16 else ("folded", "triton")
    return [pack(quantize(random(*shape)), *plan) for _ in range(copies)]


def compile_triton(job: tuple[Tile, int, Experts | None]) -> None:
    """Compiles a tile's kernels, which specialize on K, the experts and the tile, but not on N."""
    tile, k, experts = job
    if experts is None:
        for rows in (16, 8192):  # with split-K, if K is long enough, and without it
            _run_dense(random(rows, k), random_weights(1, 1024, k)[0], tile)
    else:
        weights = random_weights(1, experts.number, 64, k)
        _expert_calls(experts, 2, k == experts.hidden, weights)[0](tile)


def _search(
    rows: int, tiles: list[Any], current: Any, calls: list[Call], library: bool = True
) -> Search:
    """Finds the fastest of `tiles` and `current`, which is the tile in use.

    Each tile's result is checked against `current`'s before the tile is timed.
    """
    want, times = calls[0](current).float(), {}
    has_library = library and device.describe(GPU).sm == 90 and want.shape[1] % 16 == 0

    def bound(tile: Any) -> list[Callable[[], object]]:
        return [partial(call, tile) for call in calls]

    def attempt(tile: Any) -> None:
        if not worst_row_error(calls[0](tile), want) <= 1e-2:
            raise RuntimeError(f"{tile} disagrees with {current} at {rows} rows")
        times[tile] = microseconds(bound(tile), 3)

    for tile in dict.fromkeys([current, *tiles]):
        attempt(tile)
    if isinstance(current, HopperTile):
        for tile, ahead in product(sorted(times, key=times.__getitem__)[:3], (4, 8)):
            attempt(tile._replace(lookahead=ahead))
    # The minimum of many noisy timings is biased low, so the fastest tiles are timed again.
    finalists = [*sorted(times, key=times.__getitem__)[:_FINALISTS], current, *[None] * has_library]
    final = fairly({tile: bound(tile) for tile in finalists})
    theirs = final.pop(None, float("inf"))
    best: Any = min(final, key=final.__getitem__)
    fields = best if isinstance(best, HopperTile) else astuple(best)
    entry = Entry(rows, tuple(fields), _LIBRARY_MARGIN * theirs < final[best])
    return Search(entry, theirs if entry.library_is_faster else final[best], final[current], times)


def search_dense(
    op: str, n: int, k: int, row_counts: list[int], every_tile: bool = False
) -> Iterator[Search]:
    """With `every_tile`, the CUDA GEMM's candidates are not narrowed down by the cost model."""
    gpu, copies = device.describe(GPU), min(copies_needed(n * k), 64)
    weights = random_weights(copies, n, k, w8a16=op == "weight-only")

    def cuda_tiles(rows: int, kind: type[HopperTile]) -> list[HopperTile]:
        if every_tile:
            return list(hopper_dense.candidates(gpu, rows, n, k, False, kind))
        return cuda_candidates(rows, n, k, kind=kind)

    for rows in row_counts:
        x, used = random(rows, k), weights if rows <= 1024 else weights[:4]
        if op == "cuda":
            current: Any = selection.choose_for_hopper(gpu, rows, n, k).tile
            calls: list[Call] = [partial(_run_cuda, x, w) for w in used]
            yield _search(rows, cuda_tiles(rows, HopperTile), current, calls)
        elif op == "weight-only":
            current = selection.choose_for_hopper_w8a16(gpu, rows, n, k)
            calls = [partial(_run_w8a16, x, w) for w in used]
            yield _search(rows, cuda_tiles(rows, W8A16Tile), current, calls, library=False)
        else:
            current = selection.choose(gpu, op, "folded", rows, n, k).tile
            calls = [partial(_run_dense, x, w) for w in used]
            yield _search(rows, [*triton_candidates(op, rows, k)], current, calls)


def search_grouped(experts: Experts, n: int, k: int) -> Iterator[Search]:
    few = copies_needed(experts.top_k * n * k)
    room = torch.cuda.mem_get_info()[0] // 4 // (experts.number * n * k)
    weights = random_weights(max(1, min(few, room)), experts.number, n, k)
    for rows in ROWS["grouped"]:
        tokens = max(1, rows * experts.number // experts.top_k)
        first = (n, k) == (2 * experts.intermediate, experts.hidden)
        calls = _expert_calls(experts, tokens, first, weights if rows == 0 else weights[:3])
        current = selection.choose(device.describe(GPU), "grouped", "folded", rows, n, k).tile
        yield _search(rows, [*triton_candidates("grouped", rows, k)], current, calls, library=False)
