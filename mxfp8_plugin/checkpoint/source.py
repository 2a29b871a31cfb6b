"""Presents any checkpoint that the converter reads as the unquantized one that it stands for."""

import re
from collections.abc import Sequence
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from mxfp8_plugin.checkpoint import storage
from mxfp8_plugin.checkpoint.completeness import check_whole
from mxfp8_plugin.checkpoint.files import CheckpointError, Entry
from mxfp8_plugin.checkpoint.layer_names import expert_slices, experts_of, served_as
from mxfp8_plugin.checkpoint.manifest import (
    Manifest,
    Matrix,
    by_served_layer,
    read_manifest,
    transposed_stacks,
)
from mxfp8_plugin.checkpoint.model_facts import Stacks
from mxfp8_plugin.checkpoint.parts import Part
from mxfp8_plugin.checkpoint.skeleton import skeleton_of

# These describe the stored format, or activations that were quantized with a fixed scale.
_OF_THE_OLD_FORMAT = re.compile(
    r"(\.weight_shape|[._](input|activation)_(scale(_ub)?|zero_point)|\.input_quantizer\.\w+)$"
)
_ONE_EXPERT = re.compile(r".*\.experts\.(\d+)\.(\w+)\.weight")
_USUAL_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
# The ways in which transformers' models name their experts, after the MoE block's name. Each tensor
# has the projections that it holds. With `{}` for the expert's index, it holds one expert.
_EXPERT_FORMS = (
    {f"experts.{{}}.{usual}.weight": (usual,) for usual in _USUAL_NAMES.values()},
    {f"experts.{{}}.{short}.weight": (usual,) for short, usual in _USUAL_NAMES.items()},
    {"experts.gate_up_proj": ("gate_proj", "up_proj"), "experts.down_proj": ("down_proj",)},
    {"input_linear.weight": ("gate_proj", "up_proj"), "output_linear.weight": ("down_proj",)},
)


class PlainTensor(NamedTuple):
    """A tensor of the unquantized model."""

    entry: Entry  # its name, type and shape, and a file that holds some of it
    # For a matrix, its rows as [N, K], in order. A stack has a part for each expert's projection.
    parts: Sequence[Part] = ()
    transposed: bool = False  # whether `entry` is [experts, K, N]
    is_stored: bool = True  # whether the file holds exactly this tensor at `entry`

    @property
    def was_quantized(self) -> bool:
        return any(part.matrix.quantized for part in self.parts)

    def read(self) -> Tensor:
        if self.is_stored:
            return self.entry.read()
        (*experts, n, k), cpu = self.entry.shape, torch.device("cpu")
        rows = torch.cat([part.values(part.read(cpu)).to(self.entry.dtype) for part in self.parts])
        return rows.view(*experts, k, n).mT if self.transposed else rows.view(*experts, n, k)


class Source:
    """A whole checkpoint of floats, MXFP8 or FP8. Raises CheckpointError for any other.

    `stored` describes the files, and `plain` the same model in floats: without scales, with
    quantized weights as `dtype`, and with its experts in a form that transformers loads.
    """

    def __init__(self, folder: Path, dtype: torch.dtype = torch.bfloat16) -> None:
        self.stored = stored = read_manifest(folder, any_fp8=True)
        self.notes = check_whole(stored)
        stored.raise_errors()
        self.is_quantized, self._dtype = any(m.quantized for m in stored.matrices), dtype
        self._transposed = transposed_stacks(
            Matrix(m.name, self._as_floats(m)) for m in stored.matrices
        )
        of_matrices = {e.name for m in stored.matrices for e in (m.weight, m.scales) if e}
        others = [entry for entry in stored.entries.values() if entry.name not in of_matrices]
        if extra := next((e for e in others if e.name.endswith("pre_quant_scale")), None):
            raise CheckpointError(f"{extra} rescales a layer's input, which MXFP8 has no place for")
        self.dropped = [
            e.name for e in others if self.is_quantized and _OF_THE_OLD_FORMAT.search(e.name)
        ]
        dropped = set(self.dropped)
        matrices = [
            t for layer in by_served_layer(stored.matrices).items() for t in self._layer(*layer)
        ]
        self.tensors = [*matrices, *(PlainTensor(e) for e in others if e.name not in dropped)]
        self.tensors.sort(key=lambda tensor: (tensor.entry.path, tensor.entry.offset))
        self.plain: Manifest = replace(
            stored,
            dialect=None if self.is_quantized else stored.dialect,
            entries={tensor.entry.name: tensor.entry for tensor in self.tensors},
            matrices=[Matrix(tensor.entry.name, tensor.entry) for tensor in matrices],
        )

    def layers_in_floats(self) -> set[str]:
        """The served layers that are stored unquantized."""
        return {served_as(matrix.module) for matrix in self.stored.matrices if not matrix.quantized}

    def _as_floats(self, matrix: Matrix) -> Entry:
        dtype = self._dtype if matrix.quantized else matrix.weight.dtype
        return replace(matrix.weight, name=matrix.name, dtype=dtype, shape=matrix.shape)

    def _parts(self, matrix: Matrix) -> list[Part]:
        transposed = matrix.name in self._transposed
        whole = Part(matrix, 0, range(0), transposed)
        whole = whole._replace(layout=self._layout(whole))
        *experts, _, _ = matrix.shape
        if slices := expert_slices(matrix.name, (*experts, *whole.sizes)):
            places = [(s.expert, range(s.rows.start, s.rows.stop)) for s in slices]
        else:
            places = [(e, range(whole.sizes[0])) for e in range(experts[0] if experts else 1)]
        return [whole._replace(expert=expert, rows=rows) for expert, rows in places]

    def _layout(self, part: Part) -> storage.Layout | None:
        matrix, dialect = part.matrix, self.stored.dialect
        if matrix.scales is None or storage.is_four_bit(matrix.weight.dtype):
            return None
        scales = matrix.scales.dtype, matrix.scales.shape
        try:
            if dialect is not None and dialect.plain_fp8:
                return storage.fp8_layout(matrix.shape, *scales, dialect.block, part.transposed)
            layout = storage.scale_layout(matrix.shape, *scales)
            if part.transposed and layout.block == storage.MX_BLOCK:
                raise ValueError("belongs to a stack of [experts, K, N], so its blocks run along N")
        except ValueError as error:
            raise CheckpointError(f"{matrix.scales} {error}") from None
        return layout

    def _layer(self, name: str, matrices: list[Matrix]) -> list[PlainTensor]:
        tensors = self._regrouped(name, matrices) if self.is_quantized and experts_of(name) else []
        if not tensors and not matrices[0].quantized:
            transposed = self._transposed
            return [PlainTensor(m.weight, self._parts(m), m.name in transposed) for m in matrices]
        tensors = tensors or [self._tensor(m.name, self._parts(m), m.shape[:-2]) for m in matrices]
        stacks, shapes = self.stored.facts.family.stacks, [t.entry.shape for t in tensors]
        if stacks is Stacks.PLAIN or any(len(shape) != 3 for shape in shapes):
            return tensors
        # For these models, transformers tells [K, N] from [N, K] by the shape alone.
        if stacks is Stacks.EITHER and any(n == k for _, n, k in shapes):
            return tensors
        return [
            tensor._replace(entry=replace(tensor.entry, shape=(experts, k, n)), transposed=True)
            for tensor, (experts, n, k) in zip(tensors, shapes, strict=True)
        ]

    def _tensor(self, name: str, parts: list[Part], experts: Sequence[int]) -> PlainTensor:
        n, k = sum(len(part.rows) for part in parts) // prod(experts), parts[0].sizes[1]
        entry = replace(self._as_floats(parts[0].matrix), name=name, shape=(*experts, n, k))
        return PlainTensor(entry, parts, is_stored=False)

    def _regrouped(self, layer: str, matrices: list[Matrix]) -> list[PlainTensor]:
        """The experts in another form, if transformers loads that one and not the stored one."""
        skeleton = skeleton_of(self.stored.config)
        if skeleton is None or skeleton.loaded_into(matrices[0].name)[0]:
            return []
        found: dict[tuple[int, str], Part] = {}
        for matrix in matrices:
            slices = expert_slices(matrix.name, matrix.shape)
            names = [each.name for each in slices] if slices else [matrix.name]
            for name, part in zip(names, self._parts(matrix), strict=False):
                if (match := _ONE_EXPERT.fullmatch(name)) is None:
                    return []
                found[int(match[1]), _USUAL_NAMES.get(match[2], match[2])] = part
        block, experts = layer.removesuffix("experts"), range(len(found) // 3)
        if found.keys() != {(e, name) for e in experts for name in _USUAL_NAMES.values()}:
            return []
        if self.stored.facts.family.takes_only_stacks:  # with alternating rows, and biases
            raise CheckpointError(
                f"{matrices[0].weight} is one expert's, but this model loads only stacks of them"
            )
        for form in _EXPERT_FORMS:
            if not all(skeleton.loaded_into(block + name.format(0))[0] for name in form):
                continue
            if "{}" in next(iter(form)):
                return [
                    self._tensor(block + name.format(e), [found[e, held]], ())
                    for e in experts
                    for name, (held,) in form.items()
                ]
            return [
                self._tensor(
                    block + name, [found[e, p] for e in experts for p in held], [len(experts)]
                )
                for name, held in form.items()
            ]
        return []
