"""The values that kernels pass to each other."""

import math
from typing import Literal, NamedTuple

from torch import Tensor

from mxfp8_kernels.core.packed import PackedTensor


class Operand(NamedTuple):
    """Activations [rows, K] ready for a GEMM: 16-bit without scales, or E4M3 with them.

    In folded compute `scales` is float32 [rows], which every backend of that mode can read. Scales
    of shape [rows, groups] can be read only by the backend that made them.
    """

    values: Tensor
    scales: Tensor | None


class Norm(NamedTuple):
    """An RMSNorm of x [rows, K]. With `residual`, x is added to that in place and the sum used."""

    weight: Tensor
    epsilon: float
    residual: Tensor | None = None
    out: Tensor | None = None  # also receives the unquantized result, such as for a MoE router
    offset: float = 0.0  # added to the weight in float32. Gemma's norms add 1


class Activation(NamedTuple):
    """min(f(min(gate, gate_limit)), result_limit), times (clamp(up, up_limit) + up_offset).

    f is `function`. Without `gated`, the second factor is left out. The default is SwiGLU.
    """

    function: str = "silu"
    gated: bool = True
    interleaved: bool = False  # whether gate and up alternate by column, or are the two halves
    alpha: float = 1.0  # silu is x * sigmoid(alpha * x)
    gate_limit: float = math.inf
    result_limit: float = math.inf
    up_limit: float = math.inf
    up_offset: float = 0.0

    @property
    def fits_epilogue(self) -> bool:
        """Whether the GEMM that computes gate and up can apply it."""
        return self.gated and not self.interleaved and self.function in ("silu", "gelu_tanh")


SWIGLU = Activation()


class Experts(NamedTuple):
    """A MoE layer's weights and options. w13 is the gate and up projections, and w2 is down."""

    w13: PackedTensor
    w2: PackedTensor
    activation: Activation = SWIGLU
    scale: float = 1.0
    weights_on_input: bool = False  # whether the router's weights multiply x, not the results
    w13_bias: Tensor | None = None  # both biases are float32 [experts, N]
    w2_bias: Tensor | None = None


class Routing(NamedTuple):
    """Which expert each row of a grouped GEMM belongs to. Each row is one token-expert pair.

    Pairs are numbered token * top_k + choice. A pair whose expert id is out of range is skipped.

    Sorted form: the pairs are stably sorted by expert, with skipped pairs last. `ends[e]` is the
    first row past expert e, `tokens[r]` is the token in row r, and `rows[token, choice]` is that
    pair's row, or -1 if it is skipped. All three are int32.

    Unsorted form, for batches too small to repay a sort: row r is pair r, and only `ids` is set.
    """

    experts: int
    ends: Tensor | None = None
    tokens: Tensor | None = None
    rows: Tensor | None = None
    ids: Tensor | None = None  # int32 or int64 [tokens, top_k]
    # These two are set for rows from the masked layout [experts, capacity, K], which need no
    # gather. A "second" GEMM may then return that layout, and any GEMM may read `ends` early.
    capacity: int = 0
    expected_rows: int | None = None  # most rows are likely to have no expert


class Projection(NamedTuple):
    """The weights of a grouped GEMM, and its place in a MoE layer."""

    weight: PackedTensor
    bias: Tensor | None = None  # float32 [experts, N]
    # "first" gathers its input, which has one row per token and not per pair. "second" follows a
    # "first" with the same routing, so under PDL it may read the routing before it waits for the
    # preceding kernel.
    place: Literal["first", "second", "alone"] = "alone"
    activation: Activation | None = None  # applied in the epilogue, which it must fit

    def result_shape(self, x: Tensor, routing: Routing) -> tuple[int, int]:
        pairs = routing.tokens if routing.ids is None else routing.ids
        rows = pairs.numel() if self.place == "first" and pairs is not None else x.shape[0]
        return rows, self.weight.data.shape[1] // (1 if self.activation is None else 2)

    def likely_rows(self, x: Tensor, routing: Routing) -> int:
        """The number of rows to choose a tile for."""
        return routing.expected_rows or self.result_shape(x, routing)[0]


class TopK(NamedTuple):
    """How a router turns a token's logits into its experts and their weights."""

    k: int
    sigmoid: bool = False  # or else softmax
    renormalize: bool = True
    scale: float = 1.0  # multiplies the weights last
    # The next three are for sigmoid scores only. The bias is float32 [experts], and affects the
    # choice but not the weights. A group counts as the sum of its two highest biased scores.
    bias: Tensor | None = None
    groups: int = 1
    top_groups: int = 1
    # Experts that every token gets too. Their ids follow those of the routed ones.
    shared_experts: int = 0
    shared_weight: float = 1.0


class Router(NamedTuple):
    """An MoE layer's unquantized gate [experts, K]. Without `top_k`, only its logits are wanted."""

    weight: Tensor
    float_logits: bool  # whether the logits are float32, or rounded to the activations' type
    top_k: TopK | None


class Routed(NamedTuple):
    """What an MoE layer's norm and router give for some tokens."""

    normalized: Tensor
    residual: Tensor | None  # a new tensor: the input plus the norm's residual
    operand: Operand | None  # `normalized`, quantized for folded compute
    logits: Tensor
    choices: tuple[Tensor, Tensor] | None  # float32 weights and int32 ids


class Rotary(NamedTuple):
    """Attention's steps before its kernel: an RMSNorm of each query and key head, and then RoPE.

    RoPE pairs each of a head's first `table.shape[1] / 2` columns with the one that far on.
    """

    query_heads: int
    key_heads: int
    table: Tensor  # for each position, the cosines and then the sines
    norms: tuple[Tensor, Tensor] | None = None  # the weights for queries and for keys
    epsilon: float = 0.0
    offset: float = 0.0  # as in `Norm`


class KvSlots(NamedTuple):
    """Where tokens' keys and values go. The caches are contiguous, with one row for each slot."""

    keys: Tensor
    values: Tensor
    slots: Tensor  # int32 or int64 [tokens]
