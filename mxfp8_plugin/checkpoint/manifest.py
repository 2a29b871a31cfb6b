"""What a checkpoint holds, from its configs and headers alone, with every fault that those show."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from mxfp8_kernels.formats import MXFP8, Packing
from mxfp8_plugin.checkpoint import files, storage
from mxfp8_plugin.checkpoint.dialects import SIDE_FILE, inline_config, read_dialect
from mxfp8_plugin.checkpoint.dialects.base import Dialect, Fields
from mxfp8_plugin.checkpoint.encoded import encode
from mxfp8_plugin.checkpoint.files import CheckpointError, Entry
from mxfp8_plugin.layer_names import all_or_none, module_of, served_as

_UNDECLARED = "is for {}, but the config does not declare that beside MXFP8"


@dataclass(frozen=True)
class Matrix:
    """A weight of two or three dimensions, under the name that the unquantized model gives it."""

    name: str
    weight: Entry
    scales: Entry | None = None

    @property
    def module(self) -> str:
        return module_of(self.name)

    @property
    def quantized(self) -> bool:
        return self.scales is not None

    @property
    def packing(self) -> Packing:
        """Raises ValueError for 4-bit elements whose scales do not fit."""
        if self.scales is None or not storage.is_four_bit(self.weight.dtype):
            return MXFP8
        scales = self.scales.dtype, self.scales.shape
        return storage.four_bit_packing(self.weight.dtype, self.shape, *scales)

    @property
    def shape(self) -> tuple[int, ...]:
        if self.scales is None:
            return self.weight.shape
        return storage.element_shape(self.weight.dtype, self.weight.shape)

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes + (self.scales.nbytes if self.scales else 0)

    def read(self) -> Tensor:
        if self.scales is None:
            return self.weight.read()
        return encode(self.weight.read(), str(self.weight), self.scales.read(), str(self.scales))


@dataclass
class Manifest:
    folder: Path
    dialect: Dialect | None = None
    config: dict[str, Any] = field(default_factory=dict)
    entries: dict[str, Entry] = field(default_factory=dict)
    matrices: list[Matrix] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)

    def labels(self) -> dict[str, tuple[str, str]]:
        """Where each quantized weight and its scales are stored, for errors."""
        return {m.name: (str(m.weight), str(m.scales)) for m in self.matrices if m.quantized}

    def raise_faults(self) -> None:
        if self.faults:
            more = len(self.faults) - 1
            rest = f" (and {more} more: `mxfp8 inspect` lists them)" if more else ""
            raise CheckpointError(self.faults[0] + rest)


def read_manifest(folder: Path) -> Manifest:
    manifest = Manifest(folder)
    try:
        manifest.config = files.read_json(folder / "config.json")
        inline = inline_config(Fields(manifest.config, str(folder / "config.json")))
        manifest.dialect = read_dialect(inline, folder / SIDE_FILE)
    except CheckpointError as error:
        manifest.faults.append(str(error))
    undeclared = manifest.dialect is None and not manifest.faults
    read_tensors(manifest)
    if undeclared and any(matrix.quantized for matrix in manifest.matrices):
        manifest.faults.append(
            f"{folder / 'config.json'} declares no quantization, but the weights are MXFP8. "
            "Without --quantization mxfp8, SGLang would load them and drop their scales"
        )
    return manifest


def read_tensors(manifest: Manifest, as_update: bool = False) -> None:
    """Fill in the entries and matrices, and check them against each other and the dialect.

    An update may mix floats and MXFP8 in one layer, because it does not decide how that is served.
    """
    try:
        whole = _read_headers(manifest)
    except CheckpointError as error:
        manifest.faults.append(str(error))
        return
    _pair(manifest, whole)
    if not as_update:
        manifest.faults += split_layers(manifest.folder, manifest.matrices)


def _read_headers(manifest: Manifest) -> bool:
    """Whether every file could be read."""
    folder, entries, faults = manifest.folder, manifest.entries, manifest.faults
    index = files.read_index(folder)
    paths = sorted(set(index.values())) or files.unindexed_files(folder)
    if not paths:
        raise CheckpointError(f"{folder} has no .safetensors file; pickled weights are not read")
    unreadable = set()
    for path in paths:
        try:
            header = files.read_header(path)
        except CheckpointError as error:
            faults.append(str(error))
            unreadable.add(path)
            continue
        for entry in header:
            if entry.name in entries and not index:
                faults.append(f"{entry} is in {entries[entry.name].path.name} too")
            if entry.name not in entries or index.get(entry.name) == path:
                entries[entry.name] = entry
    faults += [
        f"{path}: {name} is listed in {files.INDEX}, but is not there"
        for name, path in index.items()
        if name not in entries and path not in unreadable and name != "lm_head.weight"  # if tied
    ]
    return not unreadable


def _pair(manifest: Manifest, whole: bool) -> None:
    weights: dict[str, Entry] = {}
    scales: dict[str, Entry] = {}
    for entry in manifest.entries.values():
        try:
            if plain := storage.scale_owner(entry.name, entry.dtype):
                group = scales
            elif plain := storage.quantized_name(entry.name, entry.dtype, entry.shape):
                group = weights
            else:
                if len(entry.shape) in (2, 3) and entry.name.endswith(("weight", "_proj")):
                    manifest.matrices.append(Matrix(entry.name, entry))
                continue
            if group.setdefault(plain, entry) is not entry:
                raise ValueError(f"is extra: {group[plain].name} is there too")
        except ValueError as error:
            manifest.faults.append(f"{entry} {error}")
    for name, weight in weights.items():
        if name in scales:
            matrix = Matrix(name, weight, scales.pop(name))
            if fault := _misfit(matrix, manifest.dialect):
                manifest.faults.append(f"{matrix.scales} {fault}")
            else:
                manifest.matrices.append(matrix)
        elif whole:
            manifest.faults.append(f"{weight} is FP8, but its scales are missing")
    if whole:
        manifest.faults += [f"{e} is extra: {name} is no FP8 weight" for name, e in scales.items()]


def _misfit(matrix: Matrix, dialect: Dialect | None) -> str | None:
    assert matrix.scales is not None
    try:
        if matrix.packing != MXFP8:
            return (
                None if dialect is None or dialect.four_bit else _UNDECLARED.format(matrix.packing)
            )
        layout = storage.scale_layout(matrix.shape, matrix.scales.dtype, matrix.scales.shape)
    except ValueError as error:
        return str(error)
    declared = dialect.block if dialect else layout.block
    # One scale for the whole weight fits any coarse block, and per-row scales are always right.
    either = matrix.scales.shape[-2:] == (1, 1) and declared != storage.MX_BLOCK
    if layout.block not in (declared, storage.MX_BLOCK) and not either:
        return (
            f"has shape {list(matrix.scales.shape)}, as for blocks of {list(layout.block)}, "
            f"but the config says {list(declared)}"
        )
    if layout.swizzled and not matrix.weight.name.endswith("_qdata"):
        return f"has shape {list(matrix.scales.shape)}, which only torchao's swizzled scales have"
    return None


def by_served_layer(matrices: Iterable[Matrix]) -> dict[str, list[Matrix]]:
    layers = defaultdict(list)
    for matrix in matrices:
        layers[served_as(matrix.module)].append(matrix)
    return layers


def split_layers(folder: Path, matrices: Iterable[Matrix]) -> list[str]:
    """A fault for each layer that SGLang serves as one, but that is quantized only in part."""
    faults = []
    for layer, parts in by_served_layer(matrices).items():
        try:
            all_or_none(layer, "quantized", {m.module: m.quantized for m in parts})
            first = parts[0].packing
            all_or_none(layer, str(first), {m.module: m.packing[:2] == first[:2] for m in parts})
        except ValueError as error:
            faults.append(f"{folder}: {error}")
    return faults
