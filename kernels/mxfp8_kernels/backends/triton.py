"""The backends that run only our Triton kernels. They differ in their tiles and weight layouts."""

from collections.abc import Callable, Hashable

import torch
import torch.nn.functional as F
from torch import Tensor

from mxfp8_kernels.backends.base import (
    Alias,
    Backend,
    DenseGemm,
    GroupedGemm,
    Quantizer,
    on_blackwell,
    on_gpu,
    on_hopper,
)
from mxfp8_kernels.core import device
from mxfp8_kernels.core.device import Device
from mxfp8_kernels.core.layouts import Interleaved, Swizzled, elements_per_item, row_spans
from mxfp8_kernels.core.operands import Activation, Operand, Projection, Routing
from mxfp8_kernels.core.packed import PackedTensor
from mxfp8_kernels.tiles import selection
from mxfp8_kernels.triton.activations import prepare_mxfp8
from mxfp8_kernels.triton.dense import dense_gemm
from mxfp8_kernels.triton.dequant import widen
from mxfp8_kernels.triton.grouped import grouped_gemm

# Picks the tile for a GEMM of that many rows with that weight.
Chooser = Callable[[int, PackedTensor], selection.Choice]


def _problem(rows: int, weight: PackedTensor) -> tuple[Device, str, tuple[int, int, int]]:
    """A GEMM as tile selection describes it. For experts, the rows are the mean per expert."""
    *experts, n, k = weight.shape
    op, rows = ("grouped", rows // experts[0]) if experts else ("dense", rows)
    return device.describe(weight.data.device), op, (rows, n, k)


def choice_for(rows: int, weight: PackedTensor) -> selection.Choice:
    gpu, op, sizes = _problem(rows, weight)
    return selection.choose(gpu, op, weight.compute, *sizes)


def _batch_invariant_choice(rows: int, weight: PackedTensor) -> selection.Choice:
    """A tile whose order of summation does not depend on `rows`, and no split-K."""
    gpu, (*experts, n, k) = device.describe(weight.data.device), weight.data.shape
    if gpu.sm == 90:  # on Hopper every tile is known to sum in the same order
        choice = choice_for(rows, weight)
    else:
        choice = selection.choose(gpu, "grouped" if experts else "dense", weight.compute, 64, n, k)
    return choice._replace(split=None)


def _weight_only_choice(rows: int, weight: PackedTensor) -> selection.Choice:
    (gpu, op, sizes), dtype = _problem(rows, weight), weight.data.dtype
    bits = 8 * dtype.itemsize // elements_per_item(dtype)
    return selection.choose_for_w8a16(gpu, op, bits, *sizes)


def _block_scaled_choice(rows: int, weight: PackedTensor) -> selection.Choice:
    gpu, op, sizes = _problem(rows, weight)
    return selection.choose_for_block_scales(gpu, op, *sizes)


class TritonDense(DenseGemm):
    def __init__(self, choose: Chooser) -> None:
        self._choose = choose

    def variant(self, rows: int, weight: PackedTensor, dtype: torch.dtype) -> Hashable:
        return self._choose(rows, weight)

    def gemm(
        self, x: Operand, weight: PackedTensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        tile, _, split = self._choose(x.values.shape[0], weight)
        return dense_gemm(x, weight, bias, dtype, tile, split)


class TritonGrouped(GroupedGemm):
    def __init__(self, choose: Chooser, fuses_activation: bool = True) -> None:
        self._choose, self.fuses_activation = choose, fuses_activation

    def gemm(
        self, x: Operand, projection: Projection, routing: Routing, dtype: torch.dtype
    ) -> Tensor:
        rows = projection.likely_rows(x.values, routing)
        tile = self._choose(rows, projection.weight).tile
        return grouped_gemm(x, projection, routing, dtype, tile)


class TritonWeightOnlyDense(DenseGemm):
    """Dequantizes weights in registers, or for many rows into memory, for torch's 16-bit GEMM."""

    def variant(self, rows: int, weight: PackedTensor, dtype: torch.dtype) -> Hashable:
        return _weight_only_choice(rows, weight)

    def gemm(
        self, x: Operand, weight: PackedTensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        values, (n, k) = x.values, weight.shape
        tile, library_is_faster, split = _weight_only_choice(len(values), weight)
        # Our kernel applies a per-row scale to the accumulator. Dequantizing such weights into
        # memory would round each of them once more.
        if weight.scales.shape[1] == 1 or not library_is_faster:
            return dense_gemm(x, weight, bias, dtype, tile, split)
        if weight.data.itemsize == 2:
            return F.linear(values, weight.data, bias)
        y = torch.empty((len(values), n), dtype=dtype, device=values.device)
        for part in row_spans(n, k):
            wide = widen(weight, part, dtype).t()
            if bias is None:
                torch.mm(values, wide, out=y[:, part])
            else:
                torch.addmm(bias[part], values, wide, out=y[:, part])
        return y


class BlockScaledQuantizer(Quantizer):
    """Quantizes activations to MXFP8: E4M3 with an E8M0 scale per 32 columns."""

    def operand(self, x: Tensor, compute: str, activation: Activation | None = None) -> Operand:
        return prepare_mxfp8(x, activation)


def _why_not(device: Device, compute: str, shape: tuple[int, ...] | None) -> str | None:
    if device.sm < 80:
        return "it needs an NVIDIA GPU of SM80 or newer"
    if compute == "folded" and device.sm < 89:
        return "folded compute needs FP8 tensor cores, which came with SM89"
    return None


def _why_not_weight_only(device: Device, compute: str, shape: tuple[int, ...] | None) -> str | None:
    if device.sm < 80 and device.kind != "xpu":
        return "it needs an NVIDIA GPU of SM80 or newer, or an Intel one"
    return None if compute == "weight-only" else "it runs weight-only compute alone"


def _why_not_block_scaled(
    device: Device, compute: str, shape: tuple[int, ...] | None
) -> str | None:
    if device.sm < 89:
        return "it needs an NVIDIA GPU of SM89 or newer"
    return None if compute == "exact" else "it runs exact compute alone"


# Runs every compute mode and every shape, so it is the last resort on NVIDIA GPUs.
TRITON = Backend(
    name="triton",
    aliases=(
        Alias("auto", lambda device: device.kind not in ("cpu", "xpu")),
        Alias("triton", lambda device: device.kind != "xpu"),
    ),
    why_not=_why_not,
    quantizer=Quantizer(),
    dense=TritonDense(choice_for),
    grouped=TritonGrouped(choice_for),
    tested=on_hopper,
)

BATCH_INVARIANT = Backend(
    name="batch-invariant",
    aliases=(Alias("auto"), Alias("triton")),
    why_not=_why_not,
    quantizer=Quantizer(),
    dense=TritonDense(_batch_invariant_choice),
    grouped=TritonGrouped(_batch_invariant_choice),
    batch_invariant=True,
    tested=on_hopper,
)

# SGLang's name for weight-only kernels. Only its MoE flag offers the value.
MARLIN = Alias("marlin", kinds=("MoE",), compute="weight-only")

# 16-bit activations, and weights of 4 to 16 bits that are reordered to dequantize quickly.
TRITON_WEIGHT_ONLY = Backend(
    name="triton-a16",
    aliases=(Alias("auto", on_gpu), Alias("triton", lambda device: device.kind == "xpu"), MARLIN),
    why_not=_why_not_weight_only,
    quantizer=Quantizer(),
    dense=TritonWeightOnlyDense(),
    grouped=TritonGrouped(_weight_only_choice),
    layouts={"weight-only": Interleaved()},
    other_formats=True,
    tested=on_hopper,
)

# MXFP8 activations and weights, for Blackwell's block-scaled MMA. Ada and Hopper emulate it.
TRITON_BLOCK_SCALED = Backend(
    name="triton-mx",
    aliases=(Alias("auto", on_blackwell), Alias("triton", on_blackwell)),
    why_not=_why_not_block_scaled,
    quantizer=BlockScaledQuantizer(),
    dense=TritonDense(_block_scaled_choice),
    # A gated epilogue needs gate and up rows in one tile, but the swizzled scales require a tile's
    # 128 weight rows to be consecutive.
    grouped=TritonGrouped(_block_scaled_choice, fuses_activation=False),
    layouts={"exact": Swizzled()},
    tested=on_hopper,
)
