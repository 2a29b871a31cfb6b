"""The values that kernels pass to each other."""

import math
from typing import Literal, NamedTuple

from torch import Tensor

from mxfp8_kernels.core.packed import PackedTensor


class Operand(NamedTuple):
    """Activations [rows, K] ready for a GEMM: 16-bit without scales, or E4M3 with them.

    Folded, a row has one float32 scale, which every backend of that mode can read. Scales
    [rows, groups] are for the backend that made them.
    """

    values: Tensor
    scales: Tensor | None


class Norm(NamedTuple):
    """RMSNorm of x [rows, K] or, after adding x to it in place, of `residual`."""

    weight: Tensor
    epsilon: float
    residual: Tensor | None = None
    out: Tensor | None = None  # gets the 16-bit result too, for a reader that is no GEMM of ours


class Activation(NamedTuple):
    """min(f(min(gate, gate_limit)), result_limit), times (clamp(up, up_limit) + up_offset).

    Without a gate the second factor is left out. The default is SwiGLU.
    """

    function: str = "silu"
    gated: bool = True
    interleaved: bool = False  # whether gate and up take turns by column, or are the two halves
    alpha: float = 1.0  # silu is x * sigmoid(alpha * x)
    gate_limit: float = math.inf
    result_limit: float = math.inf
    up_limit: float = math.inf
    up_offset: float = 0.0


SWIGLU = Activation()


class Routing(NamedTuple):
    """Which expert each row of a grouped GEMM meets. A slot is token * top_k + choice.

    Usually the slots are sorted by expert, stably, with skipped slots last. Then `ends[e]` is the
    first row past expert e, `tokens[r]` the token in row r, and `rows[token, choice]` that slot's
    row, or -1 if it is skipped; all int32. A few slots are not worth sorting. Then row r is slot r,
    and there is only `ids`, in which a number that is no expert's means skipped.
    """

    experts: int
    ends: Tensor | None = None
    tokens: Tensor | None = None
    rows: Tensor | None = None
    ids: Tensor | None = None  # int32 or int64 [tokens, top_k]


class Projection(NamedTuple):
    """The weights of a grouped GEMM, and its place in a mixture of experts."""

    weight: PackedTensor
    bias: Tensor | None = None  # float32 [experts, N]
    # The first reads a row per token, not per slot. The second comes after a first that had the
    # same routing, which is therefore complete even while the kernel just ahead still runs.
    place: Literal["first", "second", "alone"] = "alone"
    swiglu: bool = False  # whether the result is silu of its first half times its second

    def result_shape(self, x: Tensor, routing: Routing) -> tuple[int, int]:
        slots = routing.tokens if routing.ids is None else routing.ids
        rows = slots.numel() if self.place == "first" and slots is not None else x.shape[0]
        return rows, self.weight.data.shape[1] // (2 if self.swiglu else 1)
