"""Report a checkpoint's dialect, layers, sizes and faults, and what quantization costs it."""

import argparse
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from mxfp8_kernels import reference
from mxfp8_kernels.formats import FLOAT_DTYPES, MXFP8, decode_rows
from mxfp8_kernels.layouts import Rows
from mxfp8_plugin.checkpoint import files
from mxfp8_plugin.checkpoint.dialects.base import Dialect
from mxfp8_plugin.checkpoint.encoded import Encoded
from mxfp8_plugin.checkpoint.files import CheckpointError
from mxfp8_plugin.checkpoint.manifest import Manifest, Matrix, read_manifest
from mxfp8_plugin.checkpoint.selection import reasons_to_keep
from mxfp8_plugin.commands import console
from mxfp8_plugin.layer_names import expert_slices
from mxfp8_plugin.transfer import row_chunks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a checkpoint's folder or hub id")
    parser.add_argument("--against", metavar="BF16_PATH", help="the unquantized checkpoint")
    console.add_device_flag(parser)


@dataclass
class _Error:
    """Relative error in the 2-norm, gathered a few rows at a time."""

    difference: float = 0.0
    total: float = 0.0
    worst_row: float = 0.0

    def add(self, got: Tensor, want: Tensor) -> None:
        difference = (got.double() - want).square_().sum(-1)
        total = want.double().square_().sum(-1)
        worst = (difference / total).nan_to_num_(nan=0.0, posinf=1.0).max().sqrt()
        self.merge(_Error(difference.sum().item(), total.sum().item(), worst.item()))

    def merge(self, other: "_Error") -> None:
        self.difference += other.difference
        self.total += other.total
        self.worst_row = max(self.worst_row, other.worst_row)

    @property
    def overall(self) -> float:
        return math.sqrt(self.difference / self.total) if self.total else float(self.difference > 0)


class _Originals:
    """The unquantized checkpoint. Either side may have its experts stacked."""

    def __init__(self, path: str) -> None:
        manifest = read_manifest(files.locate(path))
        manifest.raise_faults()
        self._folder = manifest.folder
        self._read = lru_cache(maxsize=2)(Matrix.read)
        self._places = {n: (m, at) for m in manifest.matrices for n, at in _pieces(m)}

    def get(self, name: str, shape: torch.Size) -> Tensor:
        if name not in self._places:
            raise CheckpointError(f"{self._folder} has no {name} to compare with")
        matrix, at = self._places[name]
        original = self._read(matrix)[at]
        if original.shape != shape:
            raise CheckpointError(f"{matrix.weight} is {list(original.shape)}, not {list(shape)}")
        return original


def _pieces(matrix: Matrix) -> Iterator[tuple[str, Any]]:
    """Per-expert names and the index of each, or the matrix's own name and all of it."""
    if slices := expert_slices(matrix.name, matrix.shape):
        yield from ((part.name, (part.expert, part.rows)) for part in slices)
    else:
        yield matrix.name, slice(None)


def _measure(
    matrix: Matrix, originals: _Originals | None, device: torch.device
) -> tuple[_Error, _Error]:
    """The error that folding would add, and the error against the original."""
    folding, against, stored = _Error(), _Error(), matrix.read()
    k = matrix.shape[-1]
    for name, at in _pieces(matrix):
        piece = stored[at]
        assert isinstance(piece, Encoded)
        data, scales = piece.checked(device)
        original = originals.get(name, piece.shape).flatten(0, -2) if originals else None
        for rows in row_chunks(len(data), k, device):
            values = decode_rows(Rows(data[rows], scales[rows]))[:, :k]
            if piece.packing == MXFP8:
                folding.add(reference.quantize_rows(values).dequantize(), values)
            if original is not None:
                against.add(values, original[rows].to(device))
    if not math.isfinite(against.total):
        raise CheckpointError(f"the original of {matrix.name} holds NaN or Inf")
    return folding, against


def _why_not(dialect: Dialect | None, module: str, serialized: bool) -> str:
    """For a matrix that could have been quantized."""
    if dialect is None:
        return "not converted"
    if not dialect.quantizes(module):
        return "left out by the config"
    if serialized:
        return "stored unquantized, though the config does not list it"
    return "stored unquantized, and quantized as it loads"


def _non_finite(entry: files.Entry) -> bool:
    """Masks hold -Inf by design, so only NaN counts outside weights."""
    if entry.dtype not in FLOAT_DTYPES or entry.nbytes == 0:
        return False
    bounds = torch.stack(entry.read().aminmax())
    return bool(
        (~bounds.isfinite() if entry.name.endswith(("weight", "_proj")) else bounds.isnan()).any()
    )


def _describe(manifest: Manifest) -> Iterator[tuple[Matrix, dict[str, Any]]]:
    reasons = reasons_to_keep(manifest)
    serialized = any(matrix.quantized for matrix in manifest.matrices)
    for matrix in sorted(manifest.matrices, key=lambda matrix: matrix.name):
        layer = {
            "name": matrix.module,
            "shape": matrix.shape,
            "bytes": matrix.nbytes,
            "quantized": matrix.quantized,
        }
        if matrix.quantized:
            layer["format"] = str(matrix.packing)
        else:
            why_not = _why_not(manifest.dialect, matrix.module, serialized)
            layer["reason"] = reasons.get(matrix.name, why_not)
        yield matrix, layer


def run(args: argparse.Namespace) -> dict[str, Any]:
    device = console.chosen_device(args.device)
    manifest = read_manifest(files.locate(args.path))
    originals = _Originals(args.against) if args.against else None
    dialect, faults, layers = manifest.dialect, manifest.faults, list(_describe(manifest))
    quantized = {matrix: layer for matrix, layer in layers if matrix.quantized}
    if originals and not quantized and not faults:
        raise ValueError(f"{args.path} has no quantized layer to compare --against another")
    measured = {entry for matrix in quantized for entry in (matrix.weight, matrix.scales)}
    total_bytes, folding = sum(entry.nbytes for entry in manifest.entries.values()), _Error()
    with console.progress("reading", total_bytes) as bar:
        for matrix, layer in quantized.items():
            try:
                fold, against = _measure(matrix, originals, device)
            except CheckpointError as error:
                faults.append(str(error))
            else:
                folding.merge(fold)
                layer["folding_error"] = fold.overall
                if originals:
                    layer["error"] = against.overall
            bar.update(matrix.nbytes)
        for entry in (entry for entry in manifest.entries.values() if entry not in measured):
            if _non_finite(entry):
                faults.append(f"{entry} holds NaN or Inf")
            bar.update(entry.nbytes)
    return {
        "path": str(manifest.folder),
        "dialect": dialect and dialect.name,
        "weight_only": bool(dialect and dialect.weight_only),
        "bytes": total_bytes,
        "quantized_bytes": sum(matrix.nbytes for matrix in quantized),
        "quantized_bytes_in_bf16": sum(2 * math.prod(matrix.shape) for matrix in quantized),
        "folding_error": {"overall": folding.overall, "worst_row": folding.worst_row},
        "layers": sorted((layer for _, layer in layers), key=lambda row: -row.get("error", -1.0)),
        "notes": [
            f"{matrix.module} is stored as MXFP8, though the config leaves it out"
            for matrix in quantized
            if dialect and matrix.packing == MXFP8 and not dialect.quantizes(matrix.module)
        ],
        "faults": faults,
    }


def _render_totals(report: dict[str, Any]) -> str:
    lines = [
        console.printable(report["path"]),
        f"Dialect: {report['dialect'] or 'none'}{', weight-only' if report['weight_only'] else ''}",
        f"Size: {console.size(report['bytes'])}",
    ]
    if report["quantized_bytes"]:
        now, before = report["quantized_bytes"], report["quantized_bytes_in_bf16"]
        overall, worst = report["folding_error"]["overall"], report["folding_error"]["worst_row"]
        formats = sorted({layer["format"] for layer in report["layers"] if layer["quantized"]})
        names = " and ".join(formats)
        lines.append(f"In {names}: {console.size(now)}, which is {console.size(before)} in bf16")
        lines.append(f"Error that folding would add: {overall:.1e}, {worst:.1e} in the worst row")
    return "\n".join(lines)


def _render_layers(layers: list[dict[str, Any]]) -> str:
    """Layers that differ only in their numbers share a row."""
    groups = defaultdict(list)
    for layer in sorted(layers, key=lambda layer: layer["name"]):
        status = layer["format"] if layer["quantized"] else f"no: {layer['reason']}"
        shape = "x".join(map(str, layer["shape"]))
        groups[re.sub(r"(?<=\.)\d+(?=\.|$)", "*", layer["name"]), shape, status].append(layer)
    rows = []
    for (pattern, shape, status), same in groups.items():
        name = same[0]["name"] if len(same) == 1 else pattern
        rows.append((name, len(same), shape, console.size(sum(s["bytes"] for s in same)), status))
    return console.table(("Layers", "Count", "Shape", "Size", "Quantized"), rows)


def render(report: dict[str, Any]) -> str:
    sections = [_render_totals(report), _render_layers(report["layers"])]
    errors = [(row["name"], f"{row['error']:.3e}") for row in report["layers"] if "error" in row]
    if errors:
        sections.append(console.table(("Layer, worst first", "Relative error"), errors))
    for kind in ("notes", "faults"):
        if report[kind]:
            lines = map(console.printable, report[kind])
            sections.append("\n  ".join([f"{kind.title()}:", *lines]))
    return "\n\n".join(sections if report["faults"] else [*sections, "No faults found."])
