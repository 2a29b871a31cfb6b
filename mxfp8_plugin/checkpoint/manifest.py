"""Lists a checkpoint's tensors, pairs weights with scales, and collects the errors it finds.

Only configs and headers are read, except to compare a tensor that is in two files.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mxfp8_kernels.host import MXFP8, WeightFormat
from mxfp8_plugin.checkpoint import files, storage
from mxfp8_plugin.checkpoint.declaration import declared_dialect
from mxfp8_plugin.checkpoint.dialects import SIDE_FILE
from mxfp8_plugin.checkpoint.dialects.base import Dialect, Fields
from mxfp8_plugin.checkpoint.files import CheckpointError, Entry, Stamp
from mxfp8_plugin.checkpoint.layer_names import all_or_none, module_of, served_as
from mxfp8_plugin.checkpoint.model_facts import ModelFacts
from mxfp8_plugin.checkpoint.quantized_tensor import encode
from mxfp8_plugin.checkpoint.weight_files import INDEX, weight_files

_UNDECLARED = "is for {}, but the config does not declare that beside MXFP8"
_COMPARED_BYTES = 16 << 20


@dataclass(frozen=True)
class Matrix:
    """A 2-D or 3-D weight and its scales, if any, under its name in the unquantized model."""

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
    def weight_format(self) -> WeightFormat:
        """The quantized format. Raises ValueError if a 4-bit weight's scales do not fit it."""
        if self.scales is None or not storage.is_four_bit(self.weight.dtype):
            return MXFP8
        scales = self.scales.dtype, self.scales.shape
        return storage.four_bit_format(self.weight.dtype, self.shape, *scales)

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
    errors: list[str] = field(default_factory=list)
    strays: list[Path] = field(default_factory=list)  # safetensors files that are not read
    repeated: set[str] = field(default_factory=set)  # tensors with equal copies in several files
    stamps: dict[Path, Stamp | None] = field(default_factory=dict)  # taken before each file's read

    @property
    def facts(self) -> ModelFacts:
        return ModelFacts.of(self.config)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Each tensor's shape by name, as in the unquantized model, and so without scales."""
        stored = {e.name for m in self.matrices for e in (m.weight, m.scales) if e is not None}
        others = {name: e.shape for name, e in self.entries.items() if name not in stored}
        return others | {matrix.name: matrix.shape for matrix in self.matrices}

    def check_unchanged(self) -> None:
        for path, before in self.stamps.items():
            if files.stamp(path) != before:
                raise CheckpointError(f"{path} changed while the checkpoint was being read")

    def labels(self) -> dict[str, tuple[str, str]]:
        """The file and stored name of each quantized weight and its scales, for error messages."""
        return {m.name: (str(m.weight), str(m.scales)) for m in self.matrices if m.quantized}

    def raise_errors(self) -> None:
        if self.errors:
            more = len(self.errors) - 1
            rest = f" (and {more} more: `mxfp8 inspect` lists them)" if more else ""
            raise CheckpointError(self.errors[0] + rest)


def read_manifest(folder: Path, any_fp8: bool = False) -> Manifest:
    """With `any_fp8`, FP8 that no server takes is no error, and its scales are not checked."""
    manifest = read_config(folder, any_fp8)
    read_tensors(manifest)
    return manifest


def read_config(folder: Path, any_fp8: bool = False) -> Manifest:
    """`read_manifest` without the tensors."""
    manifest, config_file = Manifest(folder), folder / "config.json"
    manifest.stamps = {path: files.stamp(path) for path in (config_file, folder / SIDE_FILE)}
    try:
        manifest.config = files.read_json(config_file)
        manifest.dialect = declared_dialect(
            Fields(manifest.config, str(config_file)), folder, any_fp8
        )
    except CheckpointError as error:
        manifest.errors.append(str(error))
    return manifest


def read_tensors(manifest: Manifest, as_update: bool = False) -> None:
    """Fill in the entries and matrices, and check them against each other and the dialect.

    With `as_update`, the parts of a fused layer may mix floats and MXFP8, because an update does
    not decide whether the layer is quantized.
    """
    try:
        whole = read_headers(manifest)
    except CheckpointError as error:
        manifest.errors.append(str(error))
        return
    _pair(manifest, whole)
    if not as_update:
        manifest.errors += split_layers(manifest.folder, manifest.matrices)


def read_headers(manifest: Manifest) -> bool:
    """Fill in the entries. Returns whether every file could be read."""
    folder, entries, errors = manifest.folder, manifest.entries, manifest.errors
    manifest.stamps[folder / INDEX] = files.stamp(folder / INDEX)
    paths, index, manifest.strays = weight_files(folder)
    manifest.stamps.update((path, files.stamp(path)) for path in paths)
    unreadable = set()
    for path in paths:
        try:
            header = files.read_header(path)
        except CheckpointError as error:
            errors.append(str(error))
            unreadable.add(path)
            continue
        for entry in header:
            if (first := entries.setdefault(entry.name, entry)) is entry:
                continue
            manifest.repeated.add(entry.name)
            if not _same_values(first, entry):
                errors.append(f"{entry} is in {first.path.name} too, with other values")
    errors += [
        f"{path}: {name} is listed in {INDEX}, but is not there"
        for name, path in index.items()
        if name not in entries and path not in unreadable and not _is_tied_head(manifest, name)
    ]
    return not unreadable


def _is_tied_head(manifest: Manifest, name: str) -> bool:
    return name.endswith("lm_head.weight") and manifest.facts.ties_head is not False


def _same_values(one: Entry, other: Entry) -> bool:
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    for start in range(0, one.nbytes, _COMPARED_BYTES):
        size = min(_COMPARED_BYTES, one.nbytes - start)
        buffers = torch.empty((2, size), dtype=torch.uint8, device="cpu")
        for entry, buffer in zip((one, other), buffers, strict=True):
            entry.read_into(buffer, start)
        if not torch.equal(*buffers):
            return False
    return True


def _pair(manifest: Manifest, whole: bool) -> None:
    """Match quantized weights with their scales, and fill in `manifest.matrices`.

    An unmatched tensor is an error only if every file was readable, which `whole` says.
    """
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
            manifest.errors.append(f"{entry} {error}")
    for name, weight in weights.items():
        if name in scales:
            matrix = Matrix(name, weight, scales.pop(name))
            if failure := _scale_error(matrix, manifest.dialect):
                manifest.errors.append(f"{matrix.scales} {failure}")
            else:
                manifest.matrices.append(matrix)
        elif whole:
            manifest.errors.append(f"{weight} is FP8, but its scales are missing")
    if whole:
        manifest.errors += [f"{e} is extra: {name} is no FP8 weight" for name, e in scales.items()]


def _scale_error(matrix: Matrix, dialect: Dialect | None) -> str | None:
    """What is wrong with a matrix's scales, given its shape and the dialect. None if nothing."""
    assert matrix.scales is not None
    try:
        if matrix.weight_format != MXFP8:
            return (
                None
                if dialect is None or dialect.four_bit
                else _UNDECLARED.format(matrix.weight_format)
            )
        if dialect is not None and dialect.plain_fp8:
            return None
        layout = storage.scale_layout(matrix.shape, matrix.scales.dtype, matrix.scales.shape)
    except ValueError as error:
        return str(error)
    declared = dialect.block if dialect else layout.block
    # A weight with a single scale fits any coarse block size. MXFP8's own 1x32 blocks are accepted
    # under every config.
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


def transposed_stacks(matrices: Iterable[Matrix]) -> set[str]:
    """The names of the unquantized stacks that are [experts, K, N].

    One stack's shape can be ambiguous, but the shapes of a layer's two stacks together are not.
    """
    found: set[str] = set()
    for layer, parts in by_served_layer(m for m in matrices if not m.quantized).items():
        stacks = {m.module.removeprefix(f"{layer}."): m for m in parts if len(m.shape) == 3}
        if stacks.keys() == {"gate_up_proj", "down_proj"}:
            experts, intermediate, hidden = stacks["down_proj"].shape
            if stacks["gate_up_proj"].shape == (experts, hidden, 2 * intermediate):
                found.update(matrix.name for matrix in stacks.values())
    return found


def split_layers(folder: Path, matrices: Iterable[Matrix]) -> list[str]:
    """An error for each fused layer whose parts are not all stored in the same format."""
    errors = []
    for layer, parts in by_served_layer(matrices).items():
        try:
            all_or_none(layer, "quantized", {m.module: m.quantized for m in parts})
            first = parts[0].weight_format
            all_or_none(
                layer, str(first), {m.module: m.weight_format[:2] == first[:2] for m in parts}
            )
        except ValueError as error:
            errors.append(f"{folder}: {error}")
    return errors
