"""Chooses a GEMM's tile from a tuned table, or else from a heuristic or the cost model.

Nothing is timed here. In this file `rows` is the number of tokens, and the weight is [n, k].
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from mxfp8_kernels.core.device import Device
from mxfp8_kernels.core.integers import ceil_div, power_of_two_above
from mxfp8_kernels.formats import MAX_FAST_ACCUMULATION
from mxfp8_kernels.tiles import cost_model, tables
from mxfp8_kernels.tiles.hopper_dense import HopperTile, W8A16Tile
from mxfp8_kernels.tiles.tables import Entry, Tile


class Choice(NamedTuple):
    """How to run a Triton GEMM."""

    tile: Tile
    library_is_faster: bool  # whether cuBLAS beats that tile; grouped GEMMs ignore this
    split: int | None = None  # for split-K, the columns of K in each part


class HopperChoice(NamedTuple):
    tile: HopperTile
    library_is_faster: bool  # whether cuBLAS beats that tile; ignored if an activation is fused


_MIN_ROWS_TO_DEQUANTIZE_FIRST = 1024
_ONE_WAVE_TILES = (
    Tile(16, 64, 256, 4, 6, True),
    Tile(32, 64, 256, 4, 6, True),
    Tile(64, 64, 256, 4, 4, True),
    Tile(64, 128, 128, 4, 6, True),
    Tile(128, 128, 128, 8, 5, False),
)


def _block_m(rows: int, most: int) -> int:
    return min(most, max(16, power_of_two_above(rows)))


def _dense_heuristic(device: Device, rows: int, n: int) -> Choice:
    """The smallest deeply pipelined tile that needs only one wave, else one with 3 stages.

    Fewer stages take less shared memory, which can let several CTAs share an SM.
    """
    for tile in _ONE_WAVE_TILES:
        if _tiles(tile, rows, n) <= device.sm_count:
            return Choice(tile, library_is_faster=not tile.swap_ab and rows > 128)
    if rows <= 32:
        return Choice(Tile(_block_m(rows, 32), 64, 256, 4, 3, True), False)
    if rows <= 128:
        return Choice(Tile(64, 64 if rows <= 64 else 128, 128, 4, 3, True), False)
    return Choice(Tile(128, 256 if rows >= 1024 else 128, 128, 8, 3, False), True)


def _grouped_heuristic(rows: int) -> Choice:
    if rows <= 32:
        return Choice(Tile(16 if rows <= 8 else 32, 64, 256, 4, 3, True), False)
    if rows <= 64:
        return Choice(Tile(64, 128, 128, 4, 3, True), False)
    return Choice(Tile(128, 128, 128, 8, 3, False), False)


def fit(tile: Tile, device: Device, k: int) -> Tile:
    """Shrinks a tile until it suits this K and fits the device's registers and shared memory."""
    while tile.block_k > 128 and k % tile.block_k:
        tile = replace(tile, block_k=tile.block_k // 2)
    if k > MAX_FAST_ACCUMULATION and tile.block_m * tile.block_n > 4096 * tile.warps:
        tile = replace(tile, block_m=128, block_n=256, warps=8)  # promotion needs registers
    while tile.shared_memory > device.shared_memory - 2048:
        tile = replace(tile, stages=tile.stages - 1)
    return tile


def accumulation_span(k: int) -> int | None:
    """The columns of K between two promotions of the FP8 accumulator, or None if K needs none."""
    spans = ceil_div(k, MAX_FAST_ACCUMULATION)
    return None if spans == 1 else ceil_div(k, spans * 512) * 512  # every block_k divides 512


def _tiles(tile: Tile, rows: int, n: int) -> int:
    return ceil_div(rows, tile.block_m) * ceil_div(n, tile.block_n)


def folded_split(tile: Tile, device: Device, rows: int, n: int, k: int) -> int | None:
    """The split-K length if the tiles fill at most half of the SMs and K is long, else None."""
    return accumulation_span(k) if 2 * _tiles(tile, rows, n) <= device.sm_count else None


@lru_cache(maxsize=16384)
def choose(device: Device, op: str, compute: str, rows: int, n: int, k: int) -> Choice:
    """The Triton tile for `op`, which is "dense" or "grouped".

    For a grouped GEMM, `rows` is the mean per expert, rounded down.
    """
    if compute != "folded":
        return Choice(Tile(_block_m(rows, 128), 64, 128 if rows <= 32 else 64, 4, 3, True), False)
    if entries := next(tables.entries(device, [op], n, k), None):
        entry = next((entry for entry in entries if rows <= entry.rows), entries[-1])
        choice = Choice(Tile(*entry.tile), entry.library_is_faster)
    elif op == "dense":
        choice = _dense_heuristic(device, rows, n)
    else:
        choice = _grouped_heuristic(rows)
    tile = fit(choice.tile, device, k)
    split = folded_split(tile, device, rows, n, k) if op == "dense" else None
    return choice._replace(tile=tile, split=split)


def _fitted(
    device: Device, op: str, tile: Tile, stage_bytes: int, rows: int, n: int, k: int
) -> Choice:
    """Cuts the tile's stages to what fits, and splits a dense GEMM's K to give every SM work."""
    buffers = (device.shared_memory - 8192) // stage_bytes
    stages = min(tile.stages, buffers + (device.sm != 90))  # only SM90 buffers every stage
    split = None
    for parts in (2, 4, 8) if op == "dense" else ():
        whole = k % (parts * tile.block_k) == 0 and k >= 512 * parts
        if whole and parts * _tiles(tile, rows, n) <= 2 * device.sm_count:
            split = k // parts
    return Choice(replace(tile, stages=stages), False, split)


@lru_cache(maxsize=16384)
def choose_for_w8a16(device: Device, op: str, bits: int, rows: int, n: int, k: int) -> Choice:
    """The Triton tile for weights of `bits` bits and 16-bit activations.

    A tile with more tokens dequantizes each weight less often. With very many tokens, it is faster
    still to dequantize the weight once into memory and call cuBLAS's 16-bit GEMM.
    """
    block_m = _block_m(rows if op == "dense" else 2 * rows, 128)
    few = rows <= (8 if op == "dense" else 2)
    if few and device.sm == 90 and bits == 4 and k % 512 == 0 and k >= 4096:
        tile = Tile(8, 32, 512, 4, 3, True)  # reads 256 contiguous bytes of each weight row
    elif block_m <= 32:
        deep = device.sm == 90 and bits < 16 and k % 256 == 0
        tile = Tile(block_m, 64, 256 if deep else 128, 4, 3 if deep else 4, True)
    elif device.sm == 90:
        tile = Tile(block_m, 128, 128, 8, 4, True)
    else:  # other GPUs hold both MMA operands in registers, so the tile is smaller
        tile = Tile(block_m, 64, 64, 4, 4, True)
    stage_bytes = tile.block_k * (2 * tile.block_m + tile.block_n * (bits + 1) // 8)
    choice = _fitted(device, op, tile, stage_bytes, rows, n, k)
    return choice._replace(
        library_is_faster=op == "dense" and rows >= _MIN_ROWS_TO_DEQUANTIZE_FIRST
    )


@lru_cache(maxsize=16384)
def choose_for_block_scales(device: Device, op: str, rows: int, n: int, k: int) -> Choice:
    """The Triton tile for MXFP8 activations and MXFP8 weights."""
    block_m = _block_m(rows if op == "dense" else 2 * rows, 128)
    # With four warps, each thread loads its scales as whole words, which Triton can pipeline. Eight
    # warps are for large accumulators in registers; SM100 and SM103 keep theirs in tensor memory.
    in_registers = device.sm not in (100, 103)
    tile = Tile(block_m, 128, 128, 8 if block_m > 64 and in_registers else 4, 4, True)
    stage_bytes = (block_m + 128) * (132 if device.sm >= 100 else 200)  # Hopper upcasts to bf16
    return _fitted(device, op, tile, stage_bytes, rows, n, k)


def _size_class(rows: int) -> int:
    """Rounds a token count up, so that nearby counts share one cached search of the cost model."""
    step = max(8, 1 << max(0, rows.bit_length() - 5))
    return ceil_div(rows, step) * step


@lru_cache(maxsize=4096)
def _best_guess(
    device: Device, rows: int, n: int, k: int, gated: bool, kind: type[HopperTile] = HopperTile
) -> HopperTile:
    return cost_model.best_tile(tables.cost_model_for(device), device, rows, n, k, gated, kind)


def _near_entries(device: Device, ops: list[str], rows: int, n: int, k: int) -> Iterator[Entry]:
    """The table entries that were tuned for a token count close to `rows`.

    A tile's number of waves changes quickly with the token count, so a distant entry would mislead.
    """
    for entries in tables.entries(device, ops, n, k):
        entry = next((e for e in entries if rows <= e.rows), None)
        if entry is not None and (rows > 0.75 * entry.rows or entry.rows <= min(128, 8 * rows)):
            yield entry


@lru_cache(maxsize=65536)
def choose_for_hopper(
    device: Device, rows: int, n: int, k: int, gated: bool = False, in_layer: bool = False
) -> HopperChoice:
    """The tile of the Hopper FP8 GEMM.

    `gated` means that an activation is fused. `in_layer` prefers tiles tuned in a decoder layer.
    """
    for entry in _near_entries(device, ["layer", "cuda"] if in_layer else ["cuda"], rows, n, k):
        tile = HopperTile(*entry.tile)
        if not (gated and tile.tokens_as_a):
            return HopperChoice(tile, entry.library_is_faster)
    return HopperChoice(_best_guess(device, _size_class(rows), n, k, gated), False)


@lru_cache(maxsize=65536)
def choose_for_hopper_w8a16(device: Device, rows: int, n: int, k: int) -> HopperTile:
    if entry := next(_near_entries(device, ["weight-only"], rows, n, k), None):
        return W8A16Tile(*entry.tile)
    return _best_guess(device, _size_class(rows), n, k, False, W8A16Tile)


def use_tables(folder: Path | None) -> None:
    """Prefers the tables and cost models that `mxfp8 tune` wrote to `folder` to the shipped ones.

    Raises ValueError if a file there is invalid.
    """
    tables.use(folder)
    _best_guess.cache_clear()
    choose.cache_clear()
    choose_for_hopper.cache_clear()
    choose_for_hopper_w8a16.cache_clear()
