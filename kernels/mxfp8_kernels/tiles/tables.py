"""Reads and writes the JSON files that tile selection uses: tile tables and cost models.

There is one table per architecture and kernel, and one cost model per GPU name. Files in the user's
folder (MXFP8_TILES) come before those shipped in `mxfp8_configs`, where a GPU may have a folder of
tables that comes before its architecture's.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from mxfp8_kernels.core.device import Device
from mxfp8_kernels.tiles.cost_model import CostModel, limits
from mxfp8_kernels.tiles.hopper_dense import HopperTile, W8A16Tile

FORMAT = 1
_SHIPPED_SM_COUNT = 132  # of the H100 SXM, on which the shipped tables were tuned
# "dense" and "grouped" hold tiles of the Triton GEMMs. The others hold tiles of the Hopper dense
# GEMM: "cuda" as tuned alone, "layer" as tuned inside a fused decoder layer, and "weight-only" for
# its W8A16 build.
_FILE_NAME = re.compile(r"sm\d+_(dense|grouped|cuda|layer|weight-only)\.json")
_CUDA_TILES = {"cuda": HopperTile, "layer": HopperTile, "weight-only": W8A16Tile}
_COST_MODEL_NAME = re.compile(r"sm\d+_cost_[a-z0-9-]*\.json")
_DEFAULT_COST_MODEL = "sm90_cost_nvidia-h100-80gb-hbm3.json"
_DEFAULT_BANDWIDTH = 3.35e12  # of that GPU, in bytes per second
_SHAPE = re.compile(r"[1-9]\d{0,8}x([1-9]\d{0,8})")


@dataclass(frozen=True)
class Tile:
    """A tile of the Triton GEMMs. Tables store the fields by position, so their order is fixed."""

    block_m: int  # activation rows
    block_n: int  # weight rows
    block_k: int
    warps: int
    stages: int
    swap_ab: bool  # the weights are the MMA's 64-row operand, so few tokens need little padding

    @property
    def shared_memory(self) -> int:
        """Bytes that the FP8 pipeline's stages take."""
        return self.stages * (self.block_m + self.block_n) * self.block_k


class Entry(NamedTuple):
    rows: int  # the largest token count that the entry is for; per expert, if grouped
    tile: tuple[Any, ...]
    library_is_faster: bool


# The entries of each weight shape "NxK", in rising order of rows.
Table = dict[str, list[Entry]]

# The contents of the user's folder, by file name.
_user_tables: dict[str, Table] = {}
_user_cost_models: dict[str, CostModel] = {}


def file_name(sm: int, op: str) -> str:
    return f"sm{sm}_{op}.json"


def short_name(gpu: Device) -> str:
    """Such as "nvidia-h200". Only the name tells an H100 from an H200."""
    return "-".join(re.findall(r"[a-z0-9]+", gpu.name.lower()))


def cost_model_file_name(gpu: Device) -> str:
    return f"sm{gpu.sm}_cost_{short_name(gpu)}.json"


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


def _check_format(content: dict[str, Any]) -> None:
    if content.get("format") != FORMAT or content["format"] is True:
        raise ValueError(f"its format is {content.get('format')!r}; this release reads {FORMAT}")


def _parse(op: str, content: Any) -> Table:
    if not isinstance(content, dict) or not isinstance(content.get("shapes"), dict):
        raise ValueError("it has no shapes")
    _check_format(content)
    table = {}
    for shape, entries in content["shapes"].items():
        match = _SHAPE.fullmatch(shape)
        if match is None or not isinstance(entries, list):
            raise ValueError(f"{shape!r} should be NxK, with a list of entries")
        table[shape] = sorted(_entry(op, shape, int(match[1]), fields) for fields in entries)
    return table


def read(path: Path) -> Table:
    """Raises a ValueError that names the file if it is unreadable or invalid."""
    match = _FILE_NAME.fullmatch(path.name)
    assert match is not None
    try:
        return _parse(match[1], json.loads(path.read_bytes()))
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"{path} is no table of tiles: {error}") from None


def _write_atomically(path: Path, text: str) -> None:
    draft = path.with_suffix(".tmp")
    draft.write_text(text)
    draft.replace(path)


def write(path: Path, table: Table, tuned_with: Mapping[str, str]) -> None:
    """Writes one entry per line, so that retuning a table makes a readable diff."""
    blocks = [
        f'    "{shape}": [\n'
        + ",\n".join(f"      {json.dumps(entry._asdict())}" for entry in entries)
        + "\n    ]"
        for shape, entries in table.items()
    ]
    head = f'{{\n  "format": {FORMAT},\n  "tuned_with": {json.dumps(tuned_with)},\n'
    _write_atomically(path, head + '  "shapes": {\n' + ",\n".join(blocks) + "\n  }\n}\n")


def _parse_cost_model(content: Any) -> CostModel:
    if not isinstance(content, dict) or not isinstance(content.get("constants"), dict):
        raise ValueError("it has no constants")
    _check_format(content)
    constants = content["constants"]
    if unknown := [name for name in constants if name not in CostModel._fields]:
        raise ValueError(f"{unknown[0]!r} is not one of the constants")
    if missing := [name for name in CostModel._fields if name not in constants]:
        raise ValueError(f"it lacks {', '.join(missing)}")
    for name, value in constants.items():
        low, high = limits(name)
        if type(value) not in (int, float) or not low <= value <= high:
            raise ValueError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}")
    return CostModel(**constants)


def read_cost_model(path: Path) -> CostModel:
    """Raises a ValueError that names the file if it is unreadable or invalid."""
    try:
        return _parse_cost_model(json.loads(path.read_bytes()))
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a valid cost model: {error}") from None


def write_cost_model(path: Path, model: CostModel, tuned_with: Mapping[str, str]) -> None:
    content = {"format": FORMAT, "tuned_with": tuned_with, "constants": model._asdict()}
    _write_atomically(path, json.dumps(content, indent=2) + "\n")


def _read_all(folder: Path) -> tuple[dict[str, Table], dict[str, CostModel]]:
    paths = sorted(folder.glob("*.json"))
    tables = {path.name: read(path) for path in paths if _FILE_NAME.fullmatch(path.name)}
    models = {p.name: read_cost_model(p) for p in paths if _COST_MODEL_NAME.fullmatch(p.name)}
    if not tables and not models:
        raise ValueError(
            f"{folder} holds no table of tiles, such as {file_name(90, 'cuda')}, and no cost model"
        )
    return tables, models


def read_folder(folder: Path) -> dict[str, Table]:
    """A folder's tables by file name. Raises ValueError for a bad table or cost model in it."""
    return _read_all(folder)[0]


def use(folder: Path | None) -> None:
    """Prefer `folder`'s tables to the shipped ones, or none if None. An error changes nothing."""
    tables, models = ({}, {}) if folder is None else _read_all(folder)
    _user_tables.clear()
    _user_tables.update(tables)
    _user_cost_models.clear()
    _user_cost_models.update(models)


@cache
def shipped(sm: int, op: str, folder: str = "") -> Table:
    """The architecture's table, or with a GPU's `short_name` the one tuned on that GPU."""
    with resources.as_file(resources.files("mxfp8_configs") / folder / file_name(sm, op)) as path:
        return read(path) if path.is_file() else {}


def entries(gpu: Device, ops: Sequence[str], n: int, k: int) -> Iterator[list[Entry]]:
    """Yields each table's entries for a shape: the user's tables first, each in `ops` order."""
    found = [_user_tables.get(file_name(gpu.sm, op), {}) for op in ops]
    # The Hopper GEMM's shipped tiles are tuned to fill whole waves, so they suit only one SM count.
    if gpu.sm_count == _SHIPPED_SM_COUNT or ops[0] not in _CUDA_TILES:
        found += (shipped(gpu.sm, op, folder) for op in ops for folder in (short_name(gpu), ""))
    return filter(None, (table.get(f"{n}x{k}") for table in found))


@cache
def _shipped_cost_model(name: str) -> CostModel | None:
    with resources.as_file(resources.files("mxfp8_configs") / name) as path:
        return read_cost_model(path) if path.is_file() else None


def cost_model_for(gpu: Device) -> CostModel:
    """The user's constants for this GPU, else the shipped ones for it.

    Failing both, they are the H100's, with DRAM's time scaled to this GPU's bandwidth.
    """
    name = cost_model_file_name(gpu)
    if own := _user_cost_models.get(name) or _shipped_cost_model(name):
        return own
    model = _shipped_cost_model(_DEFAULT_COST_MODEL)
    assert model is not None
    slowdown = _DEFAULT_BANDWIDTH / (gpu.bandwidth or _DEFAULT_BANDWIDTH)
    return model._replace(
        dram_us_per_byte=model.dram_us_per_byte * slowdown,
        dram_half_rate_bytes=model.dram_half_rate_bytes / slowdown,  # the latency stays the same
    )
