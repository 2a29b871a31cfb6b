"""Picks the layers to leave unquantized within a budget of memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from mxfp8_evals.accuracy import ranking, simulation
from mxfp8_evals.accuracy.simulation import Layer
from mxfp8_evals.common.text_flags import DEFAULT_BUDGET, Budget

# At this ratio of folded to exact error, folding adds about as much error to a layer as MXFP8's own
# rounding does, since independent errors add in squares.
_MAX_FOLDING_PENALTY = 1.4


class Suggestion(NamedTuple):
    picks: list[int]  # indices of layers
    harms: list[float]  # each layer's estimated KL
    costs: list[int]  # the bytes that each layer takes more in 16 bits
    budget: int
    damaged: dict[int, float]  # the layers whose activations folding damages, and by what factor


def _picks(harms: list[float], costs: list[int], budget: int, damaged: list[int]) -> list[int]:
    """The layers to leave unquantized.

    Those that folding damages are always picked. The rest of the budget goes to the layers that
    lower the KL most.
    """
    others = [index for index in range(len(costs)) if index not in damaged]
    left = max(0, budget - sum(costs[index] for index in damaged))
    best = ranking.best_within([harms[i] for i in others], [costs[i] for i in others], left)
    return sorted([*damaged, *(others[index] for index in best)])


def suggest(
    model: Any, layers: Sequence[Layer], compute: str, budget: Budget | None, windows: Tensor
) -> Suggestion:
    harms, (amount, is_share) = (
        ranking.harms(model, layers, compute, windows),
        budget or DEFAULT_BUDGET,
    )
    costs = [simulation.extra_bytes(layer, compute) for layer in layers]
    nbytes = round(amount * (sum(costs) if is_share else 1))
    penalties = ranking.folding_penalties(model, layers, windows) if compute == "folded" else []
    damaged = {i: ratio for i, ratio in enumerate(penalties) if ratio > _MAX_FOLDING_PENALTY}
    return Suggestion(_picks(harms, costs, nbytes, list(damaged)), harms, costs, nbytes, damaged)
