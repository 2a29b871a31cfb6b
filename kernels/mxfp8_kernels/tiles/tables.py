"""Tables of tuned tiles: the shipped ones, and a user's. One JSON file per architecture and op."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from mxfp8_kernels.core.device import Device
from mxfp8_kernels.tiles.hopper_dense import HopperTile, W8A16Tile

FORMAT = 1
_SHIPPED_SM_COUNT = 132
# "dense" and "grouped" hold Triton's tiles, and "cuda" those of the CUDA dense GEMM. "layer" has
# that kernel's tiles again, as tuned between its neighbours in a fused decoder layer, and
# "weight-only" those of its build for that mode.
_FILE_NAME = re.compile(r"sm\d+_(dense|grouped|cuda|layer|weight-only)\.json")
_CUDA_TILES = {"cuda": HopperTile, "layer": HopperTile, "weight-only": W8A16Tile}
_SHAPE = re.compile(r"[1-9]\d{0,8}x([1-9]\d{0,8})")


@dataclass(frozen=True)
class Tile:
    block_m: int  # activation rows
    block_n: int  # weight rows
    block_k: int
    warps: int
    stages: int
    swap_ab: bool  # weights take the tensor core's 64-row side, so that few tokens waste little

    @property
    def shared_memory(self) -> int:
        """Bytes that the FP8 pipeline's stages take."""
        return self.stages * (self.block_m + self.block_n) * self.block_k


class Entry(NamedTuple):
    rows: int  # the most that it is for; per expert, if grouped
    tile: tuple[Any, ...]
    library_is_faster: bool


# By "NxK", in rising order of rows.
Table = dict[str, list[Entry]]

_users: dict[str, Table] = {}


def file_name(sm: int, op: str) -> str:
    return f"sm{sm}_{op}.json"


def _is_valid(op: str, tile: Sequence[Any], k: int) -> bool:
    if op in _CUDA_TILES:
        whole = len(tile) == len(HopperTile._fields) and all(type(v) is int for v in tile)
        return whole and _CUDA_TILES[op](*tile).fits(k)
    allowed = [(16, 32, 64, 128, 256), (64, 128, 256), (128, 256), (4, 8), range(2, 9)]
    return [type(v) for v in tile] == [*[int] * 5, bool] and all(
        value in values for value, values in zip(tile, allowed, strict=False)
    )


def _entry(op: str, shape: str, k: int, fields: Any) -> Entry:
    types = {"rows": int, "tile": list, "library_is_faster": bool}
    if not isinstance(fields, dict) or {key: type(v) for key, v in fields.items()} != types:
        raise ValueError(f"{shape}: an entry needs exactly {', '.join(types)}, not {fields}")
    if fields["rows"] < 0 or not _is_valid(op, fields["tile"], k):
        raise ValueError(f"{shape}: no kernel can run {fields}")
    return Entry(fields["rows"], tuple(fields["tile"]), fields["library_is_faster"])


def _parse(op: str, content: Any) -> Table:
    if not isinstance(content, dict) or not isinstance(content.get("shapes"), dict):
        raise ValueError("it has no shapes")
    if content.get("format") != FORMAT or content["format"] is True:
        raise ValueError(f"its format is {content.get('format')!r}; this release reads {FORMAT}")
    table = {}
    for shape, entries in content["shapes"].items():
        match = _SHAPE.fullmatch(shape)
        if match is None or not isinstance(entries, list):
            raise ValueError(f"{shape!r} should be NxK, with a list of entries")
        table[shape] = sorted(_entry(op, shape, int(match[1]), fields) for fields in entries)
    return table


def read(path: Path) -> Table:
    """Raises ValueError with the file's name."""
    match = _FILE_NAME.fullmatch(path.name)
    assert match is not None
    try:
        return _parse(match[1], json.loads(path.read_bytes()))
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"{path} is no table of tiles: {error}") from None


def write(path: Path, table: Table, tuned_with: Mapping[str, str]) -> None:
    """One entry a line, so that a retuned table makes a readable diff."""
    blocks = [
        f'    "{shape}": [\n'
        + ",\n".join(f"      {json.dumps(entry._asdict())}" for entry in entries)
        + "\n    ]"
        for shape, entries in table.items()
    ]
    head = f'{{\n  "format": {FORMAT},\n  "tuned_with": {json.dumps(tuned_with)},\n'
    draft = path.with_suffix(".tmp")
    draft.write_text(head + '  "shapes": {\n' + ",\n".join(blocks) + "\n  }\n}\n")
    draft.replace(path)


def read_folder(folder: Path) -> dict[str, Table]:
    paths = [path for path in folder.glob("*.json") if _FILE_NAME.fullmatch(path.name)]
    if not paths:
        raise ValueError(f"{folder} holds no table of tiles, such as {file_name(90, 'cuda')}")
    return {path.name: read(path) for path in paths}


def use(folder: Path | None) -> None:
    tables = {} if folder is None else read_folder(folder)
    _users.clear()
    _users.update(tables)


@cache
def shipped(sm: int, op: str) -> Table:
    with resources.as_file(resources.files("mxfp8_configs") / file_name(sm, op)) as path:
        return read(path) if path.is_file() else {}


def entries(gpu: Device, ops: Sequence[str], n: int, k: int) -> Iterator[list[Entry]]:
    """What each table has for a shape: the user's tables first, and `ops` in order."""
    found = [_users.get(file_name(gpu.sm, op), {}) for op in ops]
    # The CUDA kernel's tiles are chosen to fill one chip's waves.
    if gpu.sm_count == _SHIPPED_SM_COUNT or ops[0] not in _CUDA_TILES:
        found += (shipped(gpu.sm, op) for op in ops)
    return filter(None, (table.get(f"{n}x{k}") for table in found))
