"""Which tile a GEMM runs with: a table's, else a heuristic's. Nothing is timed here."""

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
    tile: Tile
    library_is_faster: bool  # than that tile; not read for grouped
    split: int | None = None  # the length of the spans of K that run side by side, if any


class HopperChoice(NamedTuple):
    tile: HopperTile
    library_is_faster: bool  # than our CUDA kernel, unless that also applies the activation


_FEWEST_ROWS_TO_WIDEN = 1024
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
    """The smallest tile that needs one wave only, pipelined deeply; else several blocks per SM."""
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
    """Shrink a tile until the device and this K can hold it."""
    while tile.block_k > 128 and k % tile.block_k:
        tile = replace(tile, block_k=tile.block_k // 2)
    if k > MAX_FAST_ACCUMULATION and tile.block_m * tile.block_n > 4096 * tile.warps:
        tile = replace(tile, block_m=128, block_n=256, warps=8)  # room to carry the sum
    while tile.shared_memory > device.shared_memory - 2048:
        tile = replace(tile, stages=tile.stages - 1)
    return tile


def accumulation_span(k: int) -> int | None:
    """After how many columns the FP8 tensor core's sum is carried, if it has to be."""
    spans = ceil_div(k, MAX_FAST_ACCUMULATION)
    return None if spans == 1 else ceil_div(k, spans * 512) * 512  # whole tiles of any depth


def _tiles(tile: Tile, rows: int, n: int) -> int:
    return ceil_div(rows, tile.block_m) * ceil_div(n, tile.block_n)


def folded_split(tile: Tile, device: Device, rows: int, n: int, k: int) -> int | None:
    return accumulation_span(k) if 2 * _tiles(tile, rows, n) <= device.sm_count else None


@lru_cache(maxsize=16384)
def choose(device: Device, op: str, compute: str, rows: int, n: int, k: int) -> Choice:
    """`op` is "dense" or "grouped", whose `rows` is the mean per expert, rounded down."""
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
    """As many of the tile's stages as fit, and a K split until every multiprocessor has work."""
    buffers = (device.shared_memory - 8192) // stage_bytes
    stages = min(tile.stages, buffers + (device.sm != 90))  # elsewhere the last needs no buffer
    split = None
    for parts in (2, 4, 8) if op == "dense" else ():
        whole = k % (parts * tile.block_k) == 0 and k >= 512 * parts
        if whole and parts * _tiles(tile, rows, n) <= 2 * device.sm_count:
            split = k // parts
    return Choice(replace(tile, stages=stages), False, split)


@lru_cache(maxsize=16384)
def choose_for_w8a16(device: Device, op: str, bits: int, rows: int, n: int, k: int) -> Choice:
    """For weights of that width and 16-bit activations.

    Tall tiles decode a weight less often. From some height on, decoding it once into memory and
    calling the library's 16-bit GEMM costs less still.
    """
    block_m = _block_m(rows if op == "dense" else 2 * rows, 128)
    few = rows <= (8 if op == "dense" else 2)
    if few and device.sm == 90 and bits == 4 and k % 512 == 0 and k >= 4096:
        tile = Tile(8, 32, 512, 4, 3, True)  # whose rows are read 256 bytes at a time
    elif block_m <= 32:
        deep = device.sm == 90 and bits < 16 and k % 256 == 0
        tile = Tile(block_m, 64, 256 if deep else 128, 4, 3 if deep else 4, True)
    elif device.sm == 90:
        tile = Tile(block_m, 128, 128, 8, 4, True)
    else:  # whose registers hold both operands
        tile = Tile(block_m, 64, 64, 4, 4, True)
    stage_bytes = tile.block_k * (2 * tile.block_m + tile.block_n * (bits + 1) // 8)
    choice = _fitted(device, op, tile, stage_bytes, rows, n, k)
    return choice._replace(library_is_faster=op == "dense" and rows >= _FEWEST_ROWS_TO_WIDEN)


@lru_cache(maxsize=16384)
def choose_for_block_scales(device: Device, op: str, rows: int, n: int, k: int) -> Choice:
    block_m = _block_m(rows if op == "dense" else 2 * rows, 128)
    # Four warps load a tile's scales in whole words, and so ahead. Eight have room for more sums.
    in_registers = device.sm not in (100, 103)
    tile = Tile(block_m, 128, 128, 8 if block_m > 64 and in_registers else 4, 4, True)
    stage_bytes = (block_m + 128) * (132 if device.sm >= 100 else 200)  # the emulation widens
    return _fitted(device, op, tile, stage_bytes, rows, n, k)


def _size_class(rows: int) -> int:
    step = max(8, 1 << max(0, rows.bit_length() - 5))
    return ceil_div(rows, step) * step


@lru_cache(maxsize=4096)
def _best_guess(
    device: Device, rows: int, n: int, k: int, gated: bool, kind: type[HopperTile] = HopperTile
) -> HopperTile:
    return cost_model.best_tile(tables.cost_model_for(device), device, rows, n, k, gated, kind)


def _near_entries(device: Device, ops: list[str], rows: int, n: int, k: int) -> Iterator[Entry]:
    """How many waves a tile takes changes quickly with the rows, so only a near entry counts."""
    for entries in tables.entries(device, ops, n, k):
        entry = next((e for e in entries if rows <= e.rows), None)
        if entry is not None and (rows > 0.75 * entry.rows or entry.rows <= min(128, 8 * rows)):
            yield entry


@lru_cache(maxsize=65536)
def choose_for_hopper(
    device: Device, rows: int, n: int, k: int, gated: bool = False, in_layer: bool = False
) -> HopperChoice:
    for entry in _near_entries(device, ["layer", "cuda"] if in_layer else ["cuda"], rows, n, k):
        tile = HopperTile(*entry.tile)
        if not (gated and tile.swap_ab):
            return HopperChoice(tile, entry.library_is_faster)
    return HopperChoice(_best_guess(device, _size_class(rows), n, k, gated), False)


@lru_cache(maxsize=65536)
def choose_for_hopper_w8a16(device: Device, rows: int, n: int, k: int) -> HopperTile:
    if entry := next(_near_entries(device, ["weight-only"], rows, n, k), None):
        return W8A16Tile(*entry.tile)
    return _best_guess(device, _size_class(rows), n, k, False, W8A16Tile)


def use_tables(folder: Path | None) -> None:
    """Prefer the tables that `mxfp8 tune` wrote there. Raises ValueError for a faulty one."""
    tables.use(folder)
    _best_guess.cache_clear()
    choose.cache_clear()
    choose_for_hopper.cache_clear()
    choose_for_hopper_w8a16.cache_clear()
