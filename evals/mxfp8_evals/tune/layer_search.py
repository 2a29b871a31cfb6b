"""Tunes a dense decoder layer's four GEMMs together.

With programmatic dependent launch (PDL), a GEMM starts loading its weights while the previous one
still runs, if both fit on an SM. So the tile that is fastest when a GEMM is repeated need not be
the fastest between the layer's other kernels.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from torch import Tensor

from mxfp8_evals.common.timing import (
    GPU,
    copies_needed,
    fairly,
    microseconds,
    random,
    worst_row_error,
)
from mxfp8_evals.tune.tile_search import Search, cuda_candidates, random_weights
from mxfp8_kernels import PackedTensor
from mxfp8_kernels.core import device
from mxfp8_kernels.core.operands import SWIGLU, Norm
from mxfp8_kernels.cuda.hopper.dense import dense_gemm
from mxfp8_kernels.cuda.hopper.rows import quantize_rows
from mxfp8_kernels.tiles import selection
from mxfp8_kernels.tiles.hopper_dense import HopperTile
from mxfp8_kernels.tiles.tables import Entry

_GATE_UP = 2
_MAX_ROWS_THAT_OVERLAP = 128

Tiles = tuple[HopperTile, ...]


def _layer(attended: Tensor, gain: Tensor, weights: Sequence[PackedTensor], tiles: Tiles) -> Tensor:
    """Runs the GEMMs between two attention calls: o, gate_up, down, and the next layer's qkv."""
    qkv, o, gate_up, down = weights
    norm = Norm(gain, 1e-6)
    y = dense_gemm(quantize_rows(attended), o, None, gain.dtype, tiles[1])
    y = dense_gemm(quantize_rows(y, norm), gate_up, None, gain.dtype, tiles[_GATE_UP], SWIGLU)
    y = dense_gemm(quantize_rows(y), down, None, gain.dtype, tiles[3])
    y = dense_gemm(quantize_rows(y, norm), qkv, None, gain.dtype, tiles[0])
    gain.mul_(1)  # stands in for attention: an ordinary kernel that no GEMM overlaps
    return y


def _search(
    rows: int, shapes: Sequence[tuple[int, int]], copies: list[list[PackedTensor]]
) -> list[Search]:
    gpu, hidden = device.describe(GPU), shapes[0][1]
    inputs = random(rows, shapes[1][1]), random(hidden)

    def calls(tiles: Tiles) -> list[Callable[[], object]]:
        return [partial(_layer, *inputs, weights, tiles) for weights in copies]

    first = best = tuple(
        selection.choose_for_hopper(gpu, rows, *shape, place == _GATE_UP).tile
        for place, shape in enumerate(shapes)
    )
    want = _layer(*inputs, copies[0], first).float()
    overlaps = rows <= _MAX_ROWS_THAT_OVERLAP
    for place in (_GATE_UP, 3, 1, 0, _GATE_UP, 3) if overlaps else (_GATE_UP,):
        options = cuda_candidates(rows, *shapes[place], place == _GATE_UP)[: 30 if overlaps else 12]
        trials = [(*best[:place], tile, *best[place + 1 :]) for tile in options]
        times = {tiles: microseconds(calls(tiles), 3) for tiles in trials}
        leaders = fairly(
            {tiles: calls(tiles) for tiles in [best, *sorted(times, key=times.__getitem__)[:3]]}
        )
        best = min(leaders, key=leaders.__getitem__)
    # The tolerance is loose because requantizing between GEMMs amplifies rounding differences. It
    # only has to catch a tile that computes the wrong result.
    if not worst_row_error(_layer(*inputs, copies[0], best), want) <= 0.1:
        raise RuntimeError(f"{best} disagrees with {first} at {rows} rows")
    final = fairly({first: calls(first), best: calls(best)})
    return [Search(Entry(rows, tuple(tile), False), final[best], final[first], {}) for tile in best]


def search_layer(
    shapes: Sequence[tuple[int, int]], row_counts: list[int]
) -> Iterator[list[Search]]:
    """Yields, per token count, the results for qkv, o, gate_up and down.

    `shapes` has the same order. Each result holds the time of the whole layer.
    """
    count = min(16, 1 + copies_needed(sum(n * k for n, k in shapes)))
    copies = [[random_weights(1, *shape)[0] for shape in shapes] for _ in range(count)]
    return (_search(rows, shapes, copies) for rows in row_counts)
