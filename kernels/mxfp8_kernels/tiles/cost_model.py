"""Estimates the run time of the Hopper dense GEMM, to rank tiles for shapes that have no table.

The constants are stored per GPU in `mxfp8_configs`, and `mxfp8 tune --fit` fits them.
"""

from typing import NamedTuple

from mxfp8_kernels.core.device import Device
from mxfp8_kernels.core.integers import ceil_div
from mxfp8_kernels.tiles.hopper_dense import (
    RESERVED_SHARED_BYTES,
    SM_SHARED_BYTES,
    TOKEN_BYTES,
    HopperTile,
    candidates,
)


class CostModel(NamedTuple):
    """The fitted constants. `us` is microseconds and `ps` is picoseconds.

    A column is one of the `groups * width` columns of a CTA's accumulators. A slowdown is the
    fraction that is added to a time. A power is the p of a p-norm that combines times which
    overlap: 1 adds them, and a large p takes their maximum.
    """

    # A cluster cannot span GPCs, so clusters of 3, 4 or 6 CTAs can use only this fraction of SMs.
    usable_sms_cluster_3: float
    usable_sms_cluster_4: float
    usable_sms_cluster_6: float

    # One pipeline stage is bound by WGMMA, load latency, L2 bandwidth or the loop's own overhead.
    wgmma_us_per_column: float
    fp8_min_width: float  # columns; a narrower WGMMA takes as long, as its operands bound it
    w8a16_min_width: float  # the same when the weights must first be dequantized
    load_latency_us: float
    l2_weight_ps_per_byte: float
    l2_token_ps_per_byte: float
    fp8_loop_us: float
    w8a16_loop_us: float
    stage_power: float

    # The work of an SM, apart from its pipeline stages.
    epilogue_us_per_column: float
    shared_sm_slowdown: float  # if several CTAs run on the SM at once
    wave_us: float
    second_pass_us: float  # per wave, if the result is stored in two halves
    launch_us: float
    full_sm_us: float  # if the SM has no room for the next kernel's CTA to start early (PDL)

    # Reading the weights from DRAM, which overlaps the SMs' work.
    dram_us_per_byte: float
    dram_half_rate_bytes: float  # with this many bytes in flight, DRAM reaches half its bandwidth
    reread_slowdown: float  # if several tiles along M read the same weights
    dram_start_us: float
    kernel_power: float

    # The split-K reduction, per wave.
    split_us_per_column: float
    split_us_per_cta: float
    split_full_sm_us: float  # under the same condition as `full_sm_us`

    # The fixed cost of a cluster that multicasts its loads.
    multicast_tokens_us: float
    multicast_weights_us: float


def limits(name: str) -> tuple[float, float]:
    """The range of a constant, within which the estimate neither overflows nor divides by zero."""
    if name.startswith("usable_sms"):
        return 0.25, 1.0
    return (1.0, 8.0) if name.endswith("_power") else (1e-12, 1e8)


def _usable_sms(model: CostModel, device: Device, cluster: int) -> int:
    if cluster == 3:
        return int(device.sm_count * model.usable_sms_cluster_3)
    if cluster == 4:
        return int(device.sm_count * model.usable_sms_cluster_4)
    if cluster == 6:
        return int(device.sm_count * model.usable_sms_cluster_6)
    return device.sm_count


def _smooth_max(power: float, *times: float) -> float:
    return float(sum(time**power for time in times) ** (1 / power))


def predicted_microseconds(
    model: CostModel, device: Device, tile: HopperTile, m: int, n: int, k: int
) -> float:
    """The time of x [m, k] @ w [n, k].T. Only its differences between tiles are fitted."""
    groups, width, _, stages, split_k, cluster_n, cluster_m, passes, ctas_per_sm, _ = tile
    rows, tokens, block_k = tile.rows, tile.tokens, tile.block_k
    tiles_m = ceil_div(m, tokens * cluster_m)
    ctas = ceil_div(n, rows * cluster_n) * cluster_n * tiles_m * cluster_m * split_k
    usable = _usable_sms(model, device, split_k * cluster_n * cluster_m)
    active_sms, per_sm = min(ctas, usable), ceil_div(ctas, usable)
    room = SM_SHARED_BYTES // (tile.shared_bytes + RESERVED_SHARED_BYTES)
    resident = min(per_sm, room if split_k > 1 else ctas_per_sm)
    waves, sm_is_full = ceil_div(per_sm, resident), room <= resident

    l2_ps = (
        model.l2_weight_ps_per_byte * rows * block_k / cluster_m
        + model.l2_token_ps_per_byte * tokens * TOKEN_BYTES / cluster_n
    )
    if tile.w8a16:
        min_width, loop = model.w8a16_min_width, model.w8a16_loop_us
    else:
        min_width, loop = model.fp8_min_width, model.fp8_loop_us
    stage = _smooth_max(
        model.stage_power,
        model.wgmma_us_per_column * groups * max(width, min_width),
        model.load_latency_us / (stages - 1) / resident,
        1e-6 * active_sms * l2_ps,
        loop / resident,
    )

    steps = ceil_div(ceil_div(k, block_k), split_k)
    work = per_sm * (steps * stage + model.epilogue_us_per_column * groups * width)
    work *= 1 + model.shared_sm_slowdown * (resident > 1)
    per_wave = model.wave_us + model.second_pass_us * (passes - 1)
    work += waves * per_wave + model.launch_us + model.full_sm_us * sm_is_full

    in_flight = active_sms * resident * (stages - 1) * rows * block_k / tiles_m / cluster_m
    stretch = 1 + model.dram_half_rate_bytes / in_flight + model.reread_slowdown * (tiles_m > 1)
    dram = model.dram_us_per_byte * n * k * stretch + model.dram_start_us

    reduction = waves * (
        model.split_us_per_column * groups * width
        + model.split_us_per_cta * split_k
        + model.split_full_sm_us * sm_is_full
    )
    multicast = model.multicast_tokens_us * (cluster_n > 1)
    multicast += model.multicast_weights_us * (cluster_m > 1)
    return _smooth_max(model.kernel_power, work, dram) + reduction * (split_k > 1) + multicast


def best_tile(
    model: CostModel, device: Device, m: int, n: int, k: int, gated: bool, kind: type[HopperTile]
) -> HopperTile:
    """The candidate with the least predicted time."""
    tiles = candidates(device, m, n, k, gated, kind)
    return min(tiles, key=lambda tile: predicted_microseconds(model, device, tile, m, n, k))
