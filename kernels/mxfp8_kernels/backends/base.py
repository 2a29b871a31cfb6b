"""The record that describes a backend, and the parts that run its kernels.

A part's arguments are already checked, 2-D and not empty. The steps around a GEMM default to our
Triton kernels, so a part that wraps a GEMM library has to define only `gemm`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from mxfp8_kernels.core.device import Device
from mxfp8_kernels.core.layouts import Plain
from mxfp8_kernels.core.operands import (
    Activation,
    Experts,
    Norm,
    Operand,
    Projection,
    Routed,
    Router,
    Routing,
)
from mxfp8_kernels.core.packed import PackedTensor
from mxfp8_kernels.cuda.jit import build_in_background
from mxfp8_kernels.triton.activations import normalize, prepare
from mxfp8_kernels.triton.masked import ends_of, prepare_masked, to_masked
from mxfp8_kernels.triton.routing import combine, route

KINDS = ("dense", "MoE")  # of layers. A server chooses a backend for each kind.


class Quantizer:
    """Turns activations into the left operand of a GEMM."""

    def operand(self, x: Tensor, compute: str, activation: Activation | None = None) -> Operand:
        """x, or `activation` of x, quantized as the compute mode requires."""
        return prepare(x, compute, activation)

    def masked_operand(
        self, ends: Tensor, rows: int, x: Tensor, compute: str, activation: Activation | None = None
    ) -> Operand:
        """`operand` of the rows that `ends` counts, sorted. x is sorted too, or masked if 3-D."""
        if compute != "exact":
            return prepare_masked(x, ends, rows, compute == "folded", activation)
        # Each backend has its own form of exact operand, and makes that of the unused rows too.
        x = x if x.ndim == 2 else prepare_masked(x, ends, rows, False).values
        return self.operand(x, compute, activation)

    def takes_norm(self, x: Tensor, norm: Norm, compute: str) -> bool:
        """Whether `normalized` serves that mode, and is faster than the model's own norm."""
        return compute == "folded"

    def normalized(self, x: Tensor, norm: Norm) -> Operand:
        """The RMSNorm of x, as an operand."""
        return normalize(x, norm)


class Gemv(ABC):
    """Kernels for a few tokens, which do a layer's norm, quantizer and GEMM in one launch.

    Each takes unquantized activations, and may be called only if its `takes_` method agrees. A
    norm's residual is left as it is, and the sum is returned as a new tensor.
    """

    @abstractmethod
    def takes_linear(self, x: Tensor, weight: PackedTensor, norm: Norm | None = None) -> bool: ...

    @abstractmethod
    def linear(
        self,
        x: Tensor,
        weight: PackedTensor,
        bias: Tensor | None,
        norm: Norm | None = None,
        activation: Activation | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The layer's result, or `activation` of its halves, and the new residual."""

    @abstractmethod
    def takes_experts(self, x: Tensor, experts: Experts, weights: Tensor) -> bool: ...

    @abstractmethod
    def experts(self, x: Tensor, experts: Experts, weights: Tensor, ids: Tensor) -> Tensor:
        """`moe_forward`, with each token-expert pair reading its expert's weights."""

    @abstractmethod
    def takes_router(self, x: Tensor, norm: Norm, router: Router) -> bool: ...

    @abstractmethod
    def router(self, x: Tensor, norm: Norm, router: Router, quantizes: bool) -> Routed:
        """The result has no `choices` if the kernel lacks that kind of top-k."""


class _Gemm:
    """What start-up asks of either kind of GEMM."""

    gemv: Gemv | None = None  # runs in this GEMM's place wherever it takes the arguments
    # Each builds a CUDA library that it, or its backend's quantizer, loads for a model's dtype.
    libraries: tuple[Callable[[torch.dtype], Path], ...] = ()

    def start_building(self, dtype: torch.dtype) -> None:
        """Build `libraries` side by side, while the caller goes on to load weights."""
        for library in self.libraries:
            build_in_background(library, dtype)

    def variant(self, rows: int, weight: PackedTensor, dtype: torch.dtype) -> Hashable:
        """A key that is equal for two row counts only if both compile the same kernels.

        Warm-up runs one row count per key, so that nothing compiles while a request waits.
        """
        return None

    def missing_kernels(self, dtype: torch.dtype) -> str | None:
        """A phrase for the log if a build failed and slower kernels run instead. May build."""
        return None

    def require_kernels(self, dtype: torch.dtype) -> None:
        """Raise BuildError if a build failed and no other kernel can run instead. May build."""
        return None


class DenseGemm(_Gemm, ABC):
    """Runs linear layers."""

    @abstractmethod
    def gemm(
        self, x: Operand, weight: PackedTensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        """x [M, K] @ weight [N, K].T + bias [N], as `dtype`."""

    def gemm_split_output(
        self, x: Operand, weight: PackedTensor, bias: Tensor | None, dtype: torch.dtype, cut: int
    ) -> tuple[Tensor, Tensor]:
        """The first `cut` columns of `gemm`, and the rest. Each is contiguous if that is free."""
        y = self.gemm(x, weight, bias, dtype)
        return y[:, :cut], y[:, cut:]

    def gemm_gated(
        self,
        x: Operand,
        weight: PackedTensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        activation: Activation,
    ) -> Operand:
        """`activation` of `gemm`, as the next GEMM's operand. It must fit an epilogue."""
        return prepare(self.gemm(x, weight, bias, dtype), weight.compute, activation)


class GroupedGemm(_Gemm, ABC):
    """Runs the experts of a MoE layer."""

    fuses_activation = True  # whether `gemm` honours `Projection.activation`
    takes_unsorted = True  # whether `gemm` accepts a `Routing` that holds only `ids`

    def route(self, topk_ids: Tensor, experts: int, dtype: torch.dtype) -> Routing:
        """Sort the token-expert pairs by expert. `dtype` is the model's, and selects a library."""
        return route(topk_ids, experts)

    @abstractmethod
    def gemm(
        self, x: Operand, projection: Projection, routing: Routing, dtype: torch.dtype
    ) -> Tensor:
        """Each row times its expert's weight. Result rows with no expert may hold anything."""

    def combine(self, y: Tensor, routing: Routing, weights: Tensor, scale: float) -> Tensor:
        """Each token's weighted sum of its rows of y, times `scale`, in y's type. May clobber y."""
        return combine(y, routing, weights, scale)

    def ends_of(self, counts: Tensor) -> Tensor:
        """`Routing.ends` for each expert's number of rows."""
        return ends_of(counts)

    def to_masked(self, y: Tensor, ends: Tensor, capacity: int) -> Tensor:
        """Sorted rows as [experts, capacity, N], with each expert's first and then padding."""
        return to_masked(y, ends, capacity)


class _NoGroupedGemm(GroupedGemm):
    def gemm(
        self, x: Operand, projection: Projection, routing: Routing, dtype: torch.dtype
    ) -> Tensor:
        raise ValueError(f"backend {projection.weight.backend} has no grouped GEMM")


NO_GROUPED_GEMM: GroupedGemm = _NoGroupedGemm()


class MoeKernel(ABC):
    """Runs a whole MoE layer, for a library that does not offer the steps one by one."""

    @abstractmethod
    def why_not(
        self, shapes: list[tuple[int, ...]], activation: Activation, has_bias: bool
    ) -> str | None:
        """Why it cannot run a layer whose w13 and w2 have these shapes, or None if it can."""

    @abstractmethod
    def backend_of_w13(self, activation: Activation, backend: str) -> str:
        """The backend in whose layout w13 must be, if w2 is in that of `backend`."""

    @abstractmethod
    def run(self, x: Tensor, experts: Experts, weights: Tensor, ids: Tensor) -> Tensor:
        """`moe_forward`, except that the caller applies `weights_on_input`."""


def anywhere(device: Device) -> bool:
    return True


def nowhere(device: Device) -> bool:
    return False


def on_gpu(device: Device) -> bool:
    return device.kind != "cpu"


def on_hopper(device: Device) -> bool:
    return device.sm == 90


def on_blackwell(device: Device) -> bool:
    return device.sm >= 100


class Alias(NamedTuple):
    """A value of the server's backend flags, or of `pack`'s `backend`, that selects a backend.

    Several backends may share a value. They must then agree on `kinds` and `compute`.
    """

    value: str
    where: Callable[[Device], bool] = anywhere  # the devices on which it selects this backend
    kinds: tuple[str, ...] = KINDS  # the kinds of layers whose server flag accepts the value
    compute: str | None = None  # the compute mode that the value implies for the whole model


@dataclass(frozen=True, slots=True, kw_only=True)
class Backend:
    """Everything that code outside this package may know about a backend."""

    name: str  # what `PackedTensor.backend` holds, and the log shows
    # Takes a device, a compute mode and a weight's shape (None for any shape). Returns the reason
    # why the backend cannot run that, or None if it can.
    why_not: Callable[[Device, str, tuple[int, ...] | None], str | None]
    quantizer: Quantizer
    dense: DenseGemm
    grouped: GroupedGemm = NO_GROUPED_GEMM
    moe: MoeKernel | None = None  # replaces `grouped` in a MoE layer
    # Replaces `dense` inside a fused decoder layer, where other tiles may be faster.
    fused_dense: DenseGemm | None = None
    aliases: tuple[Alias, ...] = ()
    # How weights are stored, by compute mode. A mode that is left out has its default layout.
    layouts: Mapping[str, Plain] = field(default_factory=dict)
    dtypes: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float16)  # of activations
    other_formats: bool = False  # whether it also runs weights other than MXFP8, such as MXFP4
    # Whether a row's result is independent of the rest of the batch. The aliases of such a backend
    # select it only under deterministic inference.
    batch_invariant: bool = False
    # The devices on which the project has run it. Elsewhere a server self-checks it at start-up.
    tested: Callable[[Device], bool] = nowhere
    # Set for a library that runs only some layers: the alias to which a server gives the others.
    fallback: str | None = None
    # The devices and kinds of layer for which a server's "auto" tries that library first.
    first_choice: Callable[[Device, str], bool] = lambda device, kind: False

    @property
    def kinds(self) -> tuple[str, ...]:
        return KINDS if self.moe or self.grouped is not NO_GROUPED_GEMM else ("dense",)

    def part_for(self, kind: str) -> DenseGemm | GroupedGemm:
        return self.dense if kind == "dense" else self.grouped
