"""`mxfp8 tune --fit`: fits the constants of the Hopper dense GEMM's cost model to this GPU.

Only `measure` uses the GPU. Fitting and scoring the cost model need only its timings.
"""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mxfp8_evals.tune import tile_search
from mxfp8_kernels.core.device import Device
from mxfp8_kernels.tiles import hopper_dense, tables
from mxfp8_kernels.tiles.cost_model import CostModel, limits, predicted_microseconds
from mxfp8_kernels.tiles.hopper_dense import HopperTile, W8A16Tile
from mxfp8_plugin.cli import console

# Weights [N, K] of common layers, whole or sharded. Each list spans small and large ones.
FITTED_SHAPES = (
    (1024, 4096), (2048, 768), (2560, 4096), (2560, 9728),
    (5120, 2048), (6144, 2560), (8192, 8192), (19456, 2560),
)  # fmt: skip
HELD_OUT_SHAPES = ((1536, 4096), (4096, 3584), (7168, 4096), (14336, 8192))
# The shapes take these token counts in turn, so that a short run covers every regime.
ROWS = ((8, 96, 512), (16, 128, 1024), (32, 192, 2048), (64, 256, 4096))
_TILE_TYPES = {"cuda": HopperTile, "weight-only": W8A16Tile}

# These are rounded to whole SMs, so they have no gradient and are searched. By cluster size.
_SEARCHED = {3: "usable_sms_cluster_3", 4: "usable_sms_cluster_4", 6: "usable_sms_cluster_6"}
_SMOOTH = [name for name in CostModel._fields if name not in _SEARCHED.values()]
# Holds a constant near its starting value where the timings do not determine it.
_PRIOR_WEIGHT = 0.1
# A relative error above this counts linearly, so that a disturbed timing cannot steer the fit.
_OUTLIER = 0.03
_MAX_STEPS = 20

Vector = NDArray[np.float64]


class Case(NamedTuple):
    """One GEMM, with the measured microseconds of every tile that the cost model may choose."""

    rows: int
    n: int
    k: int
    times: Mapping[HopperTile, float]


def measure(gpu: Device, shapes: Sequence[tuple[int, int]]) -> Iterator[Case]:
    """Times each shape with the FP8 and the W8A16 kernel."""
    for index, (n, k) in enumerate(console.steps("timing", shapes)):
        row_counts = list(ROWS[index % len(ROWS)])
        for op, kind in _TILE_TYPES.items():
            for search in tile_search.search_dense(op, n, k, row_counts, every_tile=True):
                rows = search.entry.rows
                # The search also times tiles that the model cannot choose, such as a table's.
                tiles = hopper_dense.candidates(gpu, rows, n, k, False, kind)
                yield Case(rows, n, k, {tile: search.times[tile] for tile in tiles})


def _predictions(model: CostModel, gpu: Device, case: Case) -> list[float]:
    rows, n, k, tiles = case
    return [predicted_microseconds(model, gpu, tile, rows, n, k) for tile in tiles]


def _residuals(model: CostModel, gpu: Device, cases: Sequence[Case]) -> Vector:
    """Each timing's relative error, weighted so that cases count equally and fast tiles most."""
    parts = []
    for case in cases:
        times = np.array([*case.times.values()])
        weights = times.min() / times**2 * np.sqrt(100 / len(times))
        errors = np.array(_predictions(model, gpu, case)) - times
        # A time that all tiles share, such as the activation quantizer's, changes no ranking.
        parts.append(weights * (errors - np.average(errors, weights=weights**2)))
    return np.concatenate(parts)


def _search_usable_sms(model: CostModel, gpu: Device, cases: Sequence[Case]) -> CostModel:
    def loss(trial: CostModel) -> float:
        return float(np.hypot(_residuals(trial, gpu, cases), _OUTLIER).sum())

    for cluster, name in _SEARCHED.items():
        counts = [sms for sms in range(0, gpu.sm_count + 1, cluster) if sms > 0.6 * gpu.sm_count]
        # Half an SM more, so that rounding the fraction cannot lose a whole one.
        fractions = [min(1.0, (sms + 0.5) / gpu.sm_count) for sms in counts]
        model = min([model, *(model._replace(**{name: f}) for f in fractions)], key=loss)
    return model


def _least_squares(
    model: CostModel, prior: CostModel, gpu: Device, cases: Sequence[Case]
) -> CostModel:
    """Fits the constants' logarithms, which keeps them positive and their steps comparable."""
    from scipy.optimize import least_squares  # slow to import

    def logs_of(source: CostModel) -> Vector:
        return np.log([getattr(source, name) for name in _SMOOTH])

    def model_at(logs: Vector) -> CostModel:
        return model._replace(**dict(zip(_SMOOTH, np.exp(logs).tolist(), strict=True)))

    def residuals(logs: Vector) -> Vector:
        pull = _PRIOR_WEIGHT * (logs - logs_of(prior))
        return np.concatenate([_residuals(model_at(logs), gpu, cases), pull])

    low, high = np.log([limits(name) for name in _SMOOTH]).T
    start = logs_of(model).clip(low, high)
    options = {"loss": "soft_l1", "f_scale": _OUTLIER, "ftol": 1e-3, "max_nfev": _MAX_STEPS}
    return model_at(least_squares(residuals, start, bounds=(low, high), **options).x)


def fit(prior: CostModel, gpu: Device, cases: Sequence[Case]) -> CostModel:
    """The constants that explain the timings best, starting from `prior`, to four digits."""
    model = prior
    for _ in range(2):  # the best count of SMs depends on the other constants, and they on it
        model = _least_squares(_search_usable_sms(model, gpu, cases), prior, gpu, cases)
    return CostModel(*(float(f"{value:.4g}") for value in model))


def regret(model: CostModel, gpu: Device, cases: Sequence[Case]) -> dict[str, float]:
    """How much longer the model's tile takes than the fastest: the geometric mean and the worst."""
    ratios = []
    for case in cases:
        times = [*case.times.values()]
        ratios.append(times[int(np.argmin(_predictions(model, gpu, case)))] / min(times))
    return {"mean": statistics.geometric_mean(ratios) - 1, "worst": max(ratios) - 1}


def run(gpu: Device, folder: Path, tuned_with: Mapping[str, str]) -> dict[str, Any]:
    before = tables.cost_model_for(gpu)
    fitted, held_out = list(measure(gpu, FITTED_SHAPES)), list(measure(gpu, HELD_OUT_SHAPES))
    after = fit(before, gpu, fitted)
    path = folder / tables.cost_model_file_name(gpu)
    tables.write_cost_model(path, after, tuned_with)
    models = {"before": before, "after": after}
    return {
        "device": gpu.name,
        "cost_model": str(path),
        "timings": sum(len(case.times) for case in fitted + held_out),
        "constants": {when: model._asdict() for when, model in models.items()},
        "regret": {
            shapes: {when: regret(model, gpu, cases) for when, model in models.items()}
            for shapes, cases in (("fitted", fitted), ("held_out", held_out))
        },
    }


def render(result: dict[str, Any]) -> str:
    rows = [
        [shapes.replace("_", " ")]
        + [f"{own[when][key]:.1%}" for key in ("mean", "worst") for when in ("before", "after")]
        for shapes, own in result["regret"].items()
    ]
    header = ["shapes", "mean regret before", "after", "worst before", "after"]
    path, held_out = Path(result["cost_model"]), result["regret"]["held_out"]
    if held_out["after"]["mean"] < held_out["before"]["mean"]:
        advice = f"Serve with MXFP8_TILES={path.parent}"
    else:
        advice = "It chooses no better tiles than the shipped constants, so you can delete it."
    lines = f"Fitted on {result['device']}, and wrote {path}", advice
    return "\n".join([console.table(header, rows), *map(console.printable, lines)])
