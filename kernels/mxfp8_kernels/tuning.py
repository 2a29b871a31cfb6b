"""Which tile a GEMM runs with: a shipped table's, else a heuristic's. Nothing is timed here."""

import json
import math
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from importlib import resources
from typing import NamedTuple

from mxfp8_kernels.device import Device
from mxfp8_kernels.formats import MAX_FAST_ACCUMULATION

TABLE_FORMAT = 1


@dataclass(frozen=True)
class Tile:
    block_m: int  # activation rows
    block_n: int  # weight rows
    block_k: int
    warps: int
    stages: int
    swap: bool  # weights take the tensor core's 64-row side, so that few tokens waste little

    @property
    def shared_memory(self) -> int:
        """Bytes that the FP8 pipeline's stages take."""
        return self.stages * (self.block_m + self.block_n) * self.block_k


class Choice(NamedTuple):
    tile: Tile
    library_is_faster: bool  # `auto` then calls cuBLASLt (dense) or CUTLASS (grouped)


_ONE_WAVE_TILES = (
    Tile(16, 64, 256, 4, 6, True),
    Tile(32, 64, 256, 4, 6, True),
    Tile(64, 64, 256, 4, 4, True),
    Tile(64, 128, 128, 4, 6, True),
    Tile(128, 128, 128, 8, 5, False),
)


@cache
def _table(sm: int, op: str) -> dict[str, list[tuple[int, Choice]]]:
    """Maps "NxK" to (most rows, choice) in rising order. The last entry has no upper bound."""
    path = resources.files("mxfp8_configs") / f"sm{sm}_{op}.json"
    if not path.is_file():
        return {}
    table = json.loads(path.read_text())
    if table["format"] != TABLE_FORMAT:
        raise ValueError(f"{path} has format {table['format']}, not {TABLE_FORMAT}")
    return {
        shape: [(e["rows"], Choice(Tile(*e["tile"]), e["library_is_faster"])) for e in entries]
        for shape, entries in table["shapes"].items()
    }


def _block_m(rows: int, most: int) -> int:
    return min(most, max(16, 1 << (rows - 1).bit_length()))


def _dense_heuristic(device: Device, rows: int, n: int) -> Choice:
    """The smallest tile that needs one wave only, pipelined deeply; else several blocks per SM."""
    for tile in _ONE_WAVE_TILES:
        if math.ceil(rows / tile.block_m) * math.ceil(n / tile.block_n) <= device.multiprocessors:
            return Choice(tile, library_is_faster=not tile.swap and rows > 128)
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


def _fit(tile: Tile, device: Device, k: int) -> Tile:
    """Shrink a tile until the device and this K can hold it."""
    while tile.block_k > 128 and k % tile.block_k:
        tile = replace(tile, block_k=tile.block_k // 2)
    if k > MAX_FAST_ACCUMULATION and tile.block_m * tile.block_n > 2048 * tile.warps:
        tile = replace(tile, block_m=128, block_n=128, warps=8)  # room for a second accumulator
    while tile.shared_memory > device.shared_memory - 2048:
        tile = replace(tile, stages=tile.stages - 1)
    return tile


@lru_cache(maxsize=16384)
def choose(device: Device, op: str, compute: str, rows: int, n: int, k: int) -> Choice:
    """`op` is "dense" or "grouped", whose `rows` is the mean per expert, rounded down."""
    if compute != "folded":
        return Choice(Tile(_block_m(rows, 128), 64, 128 if rows <= 32 else 64, 4, 3, True), False)
    if entries := _table(device.sm, op).get(f"{n}x{k}"):
        choice = next((choice for most, choice in entries if rows <= most), entries[-1][1])
    elif op == "dense":
        choice = _dense_heuristic(device, rows, n)
    else:
        choice = _grouped_heuristic(rows)
    return choice._replace(tile=_fit(choice.tile, device, k))
