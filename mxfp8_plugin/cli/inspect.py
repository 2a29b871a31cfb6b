"""Report a checkpoint's dialect, layers, sizes and faults, and what quantization costs it."""

import argparse
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from mxfp8_kernels import quantize
from mxfp8_kernels.host import FLOAT_DTYPES, MXFP8, Rows, dequantize_rows, folding, reference
from mxfp8_plugin.checkpoint import files
from mxfp8_plugin.checkpoint.completeness import check_whole
from mxfp8_plugin.checkpoint.declaration import UNDECLARED
from mxfp8_plugin.checkpoint.files import CheckpointError
from mxfp8_plugin.checkpoint.layer_names import expert_slices, in_any_layer, served_as
from mxfp8_plugin.checkpoint.manifest import Manifest, Matrix, read_manifest, transposed_stacks
from mxfp8_plugin.checkpoint.patterns import Patterns
from mxfp8_plugin.checkpoint.quantized_tensor import QuantizedTensor, as_served, is_block_fp8
from mxfp8_plugin.checkpoint.transfer import row_chunks
from mxfp8_plugin.cli import console
from mxfp8_plugin.policy.rules import Decision, Reason
from mxfp8_plugin.policy.stored import decide_layers
from mxfp8_plugin.weights.live import largest_magnitude

_BLOCK_FP8 = "block FP8"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a checkpoint's folder or hub id")
    parser.add_argument("--against", metavar="BF16_PATH", help="the unquantized checkpoint")
    console.add_device_flag(parser)


@dataclass
class _Error:
    """Relative error in the 2-norm, accumulated a few rows at a time."""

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
    """The unquantized checkpoint of `--against`. Either checkpoint may stack its experts."""

    def __init__(self, path: str) -> None:
        manifest = read_manifest(files.locate(path))
        manifest.raise_errors()
        self._folder = manifest.folder
        self._transposed = transposed_stacks(manifest.matrices)
        self._read = lru_cache(maxsize=2)(self._read_as_n_by_k)
        self._places = {
            name: (matrix, at)
            for matrix in manifest.matrices
            for name, at in _pieces(matrix, matrix.name in self._transposed)
        }

    def _read_as_n_by_k(self, matrix: Matrix) -> Tensor:
        return matrix.read().mT if matrix.name in self._transposed else matrix.read()

    def get(self, name: str, shape: torch.Size) -> Tensor:
        if name not in self._places:
            raise CheckpointError(f"{self._folder} has no {name} to compare with")
        matrix, at = self._places[name]
        original = self._read(matrix)[at]
        if original.shape != shape:
            raise CheckpointError(f"{matrix.weight} is {list(original.shape)}, not {list(shape)}")
        return original


def _pieces(matrix: Matrix, transposed: bool = False) -> Iterator[tuple[str, Any]]:
    """The name and index of each per-expert weight in a stack. Any other matrix is one piece."""
    *experts, n, k = matrix.shape
    if slices := expert_slices(matrix.name, (*experts, k, n) if transposed else matrix.shape):
        yield from ((part.name, (part.expert, part.rows)) for part in slices)
    else:
        yield matrix.name, slice(None)


@dataclass
class _Measures:
    folding: _Error = field(default_factory=_Error)
    against: _Error = field(default_factory=_Error)
    folding_loss: float = 0.0  # for a stack, that of the worst expert
    is_block_fp8: bool = False


def _measure(matrix: Matrix, originals: _Originals | None, device: torch.device) -> _Measures:
    stored = matrix.read()
    found = _Measures(is_block_fp8=is_block_fp8(stored))
    for name, at in _pieces(matrix):
        piece = stored[at]
        assert isinstance(piece, QuantizedTensor)
        data, scales = piece.checked(device)
        original = originals.get(name, piece.shape).flatten(0, -2) if originals else None
        relative_errors, k = [], piece.shape[-1]
        for rows in row_chunks(len(data), k, device):
            values = dequantize_rows(as_served(Rows(data[rows], scales[rows])))
            if matrix.weight_format == MXFP8:
                folded = reference.quantize_rows(values).dequantize()
                found.folding.add(folded, values)
                relative_errors.append(reference.block_errors(values, folded))
            if original is not None:
                found.against.add(values[:, :k], original[rows].to(device))
        if relative_errors:
            found.folding_loss = max(found.folding_loss, folding.loss(torch.cat(relative_errors)))
    if not math.isfinite(found.against.total):
        raise CheckpointError(f"the original of {matrix.name} holds NaN or Inf")
    return found


def _loss_of_floats(matrix: Matrix, transposed: bool, device: torch.device) -> float | None:
    """The folding loss of a matrix that a server would quantize. None if it holds NaN or Inf."""
    stored, loss = matrix.read().mT if transposed else matrix.read(), 0.0
    for _, at in _pieces(matrix, transposed):
        piece = stored[at]
        if not math.isfinite(largest_magnitude(piece)):
            return None
        n, k = piece.shape
        chunks = (piece[rows].to(device) for rows in row_chunks(n, k, device))
        relative_errors = torch.cat([folding.row_errors(quantize(chunk)) for chunk in chunks])
        loss = max(loss, folding.loss(relative_errors))
    return loss


def _why_not(manifest: Manifest, matrix: Matrix, reason: Reason | None) -> str:
    """The reason to report for a matrix that is stored unquantized."""
    if reason is Reason.STORED:
        listed = manifest.dialect is not None and not manifest.dialect.quantizes(matrix.module)
        return Reason.CONFIG if listed else f"{reason}, though the config does not list it"
    if reason is None and manifest.dialect is not None:
        return "stored unquantized, and quantized as it loads"
    return reason or "not converted"


def _non_finite(entry: files.Entry) -> bool:
    """Whether a tensor holds NaN, or a weight holds Inf. Attention masks hold -Inf by design."""
    if entry.dtype not in FLOAT_DTYPES or entry.nbytes == 0:
        return False
    bounds = torch.stack(entry.read().aminmax())
    return bool(
        (~bounds.isfinite() if entry.name.endswith(("weight", "_proj")) else bounds.isnan()).any()
    )


def _decide(manifest: Manifest) -> dict[Matrix, Decision]:
    try:
        decisions = decide_layers(manifest, Patterns())
    except ValueError as error:  # the config covers only some parts of a fused layer
        manifest.errors.append(f"{manifest.folder}: {error}")
        decisions = decide_layers(replace(manifest, dialect=None), Patterns())
    in_order = sorted(manifest.matrices, key=lambda matrix: matrix.name)
    return {matrix: decisions[served_as(matrix.module)] for matrix in in_order}


def _describe(manifest: Manifest, matrix: Matrix, decision: Decision) -> dict[str, Any]:
    layer = {
        "name": matrix.module,
        "shape": matrix.shape,
        "bytes": matrix.nbytes,
        "quantized": matrix.quantized,
    }
    if matrix.quantized:
        return layer | {"format": str(matrix.weight_format)}
    return layer | {"reason": str(_why_not(manifest, matrix, decision.reason))}


def _notes(
    manifest: Manifest, decisions: dict[Matrix, Decision], layers: dict[Matrix, dict[str, Any]]
) -> Iterator[str]:
    dialect = manifest.dialect
    if dialect is not None and dialect.name == UNDECLARED:
        yield "the weights are MXFP8, but no config says so, and other engines would misread them"
    if any(layer.get("format") == _BLOCK_FP8 for layer in layers.values()):
        yield (
            "some scales are no powers of two, so --quantization mxfp8 rounds those weights a "
            "second time. The errors shown are those after that"
        )
    for matrix, decision in decisions.items():
        name, listed = matrix.module, dialect is not None and not dialect.quantizes(matrix.module)
        if matrix.quantized and not decision.quantized:
            yield f"{name} is stored quantized, but is served in 16 bits ({decision.reason})"
        elif matrix.quantized and matrix.weight_format == MXFP8 and listed:
            yield f"{name} is stored as MXFP8, though the config leaves it out"
        if (loss := layers[matrix].get("folding_loss", 0.0)) > folding.MAX_LOSS:
            yield f"{name} is served in exact compute, never folded: {folding.describe(loss)}"


def run(args: argparse.Namespace) -> dict[str, Any]:
    device = console.chosen_device(args.device)
    manifest = read_manifest(files.locate(args.path))
    originals = _Originals(args.against) if args.against else None
    notes, decisions = check_whole(manifest), _decide(manifest)
    dialect, errors = manifest.dialect, manifest.errors
    layers = {matrix: _describe(manifest, matrix, decisions[matrix]) for matrix in decisions}
    quantized = [matrix for matrix in layers if matrix.quantized]
    if originals and not quantized and not errors:
        raise ValueError(f"{args.path} has no quantized layer to compare --against another")
    transposed, unread = transposed_stacks(manifest.matrices), dict(manifest.entries)
    total_bytes, folding_error = sum(entry.nbytes for entry in unread.values()), _Error()
    with console.progress("reading", total_bytes) as bar:
        for matrix, layer in layers.items():
            if matrix.scales is not None:
                try:
                    found = _measure(matrix, originals, device)
                except CheckpointError as error:
                    errors.append(str(error))
                else:
                    folding_error.merge(found.folding)
                    layer |= {
                        "folding_error": found.folding.overall,
                        "folding_loss": found.folding_loss,
                    }
                    layer |= {"error": found.against.overall} if originals else {}
                    layer |= {"format": _BLOCK_FP8} if found.is_block_fp8 else {}
                del unread[matrix.scales.name]
            else:
                would_be = decisions[matrix].quantized and not errors
                loss = (
                    _loss_of_floats(matrix, matrix.name in transposed, device) if would_be else None
                )
                if loss is None:
                    continue
                layer["folding_loss"] = loss
            del unread[matrix.weight.name]
            bar.update(matrix.nbytes)
        for entry in unread.values():
            if _non_finite(entry):
                errors.append(f"{entry} holds NaN or Inf")
            bar.update(entry.nbytes)
    manifest.check_unchanged()
    return {
        "path": str(manifest.folder),
        "dialect": dialect and dialect.name,
        "weight_only": bool(dialect and dialect.weight_only),
        "bytes": total_bytes,
        "quantized_bytes": sum(matrix.nbytes for matrix in quantized),
        "quantized_bytes_in_bf16": sum(2 * math.prod(matrix.shape) for matrix in quantized),
        "folding_error": {"overall": folding_error.overall, "worst_row": folding_error.worst_row},
        "folding_loss": max((row.get("folding_loss", 0.0) for row in layers.values()), default=0.0),
        "layers": sorted(layers.values(), key=lambda row: -row.get("error", -1.0)),
        "notes": [*notes, *_notes(manifest, decisions, layers)],
        "faults": errors,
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
    if any("folding_loss" in layer for layer in report["layers"]):
        loss, bound = report["folding_loss"], folding.MAX_LOSS
        lines.append(f"Folding loss of the worst layer: {loss:.1e} (the bound is {bound:.0e})")
    return "\n".join(lines)


def _render_layers(layers: list[dict[str, Any]]) -> str:
    """Layers that differ only in their numbers share a row."""
    groups = defaultdict(list)
    for layer in sorted(layers, key=lambda layer: layer["name"]):
        status = layer["format"] if layer["quantized"] else f"no: {layer['reason']}"
        shape = "x".join(map(str, layer["shape"]))
        groups[in_any_layer(layer["name"]), shape, status].append(layer)
    rows = []
    for (pattern, shape, status), same in groups.items():
        name = same[0]["name"] if len(same) == 1 else pattern
        rows.append((name, len(same), shape, console.size(sum(s["bytes"] for s in same)), status))
    return console.table(("Layers", "Count", "Shape", "Size", "Quantized"), rows)


def render(report: dict[str, Any]) -> str:
    sections = [_render_totals(report), _render_layers(report["layers"])]
    relative_errors = [
        (row["name"], f"{row['error']:.3e}") for row in report["layers"] if "error" in row
    ]
    if relative_errors:
        sections.append(console.table(("Layer, worst first", "Relative error"), relative_errors))
    for kind in ("notes", "faults"):
        if report[kind]:
            lines = map(console.printable, report[kind])
            sections.append("\n  ".join([f"{kind.title()}:", *lines]))
    return "\n\n".join(sections if report["faults"] else [*sections, "No faults found."])
