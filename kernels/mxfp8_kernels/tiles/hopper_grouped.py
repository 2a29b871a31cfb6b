"""The tiles of the Hopper grouped GEMM, and the rules that choose one."""

from typing import NamedTuple

from mxfp8_kernels.core.device import Device
from mxfp8_kernels.formats import MAX_FAST_ACCUMULATION

# (groups, slabs, widest) of each compiled kernel. The slowest to compile is first.
KERNELS = ((2, 1, 256), (2, 2, 144), (2, 2, 128), (1, 1, 32))
W8A16_KERNELS = ((2, 2, 144), (2, 1, 128), (2, 1, 32))
_FAST_MEMORY = 4e12  # bytes per second, between an H100's and an H200's


class GroupedTile(NamedTuple):
    groups: int  # consumer warpgroups
    slabs: int  # slabs of 64 weight rows in each warpgroup
    widest: int  # the most tokens that the accumulators have registers for
    capacity: int  # the tokens in a pipeline stage. An expert with more gets several tiles
    shared_kib: int  # a CTA's shared memory, which holds as many stages as fit
    ctas_per_sm: int
    prefetch_mib: int = 0  # of the first experts' weights, loaded into L2 while the router runs
    cluster: int = 1  # 2 makes two CTAs share each load of weights. It needs a sorted routing


def choose(device: Device, rows: int, experts: int, n: int, k: int) -> GroupedTile:
    """The tile for `rows` token-expert pairs. The thresholds come from an H100 and an H200.

    The host knows only the mean rows per expert, so the capacity leaves room for a busier expert.
    """
    mean, has_fast_memory = rows / experts, (device.bandwidth or 0) > _FAST_MEMORY
    if k <= 128 and mean > 0.25:  # a tile is one stage, so the most weight rows repay its epilogue
        return GroupedTile(2, 2, 128, 32 if mean <= 8 else 128, 227, 1)
    if n <= 256 and 0.25 < mean <= 8:  # the next GEMM has that tile, which needs the whole SM
        return GroupedTile(2, 1, 256, 32, 227, 1)
    if mean <= 8:  # half an SM's shared memory lets the second GEMM load during the first
        return GroupedTile(1, 1, 32, 16 if mean <= 2 else 32, 113, 2)
    waves = experts * n / 128 / device.sm_count
    if waves <= 2 and mean <= 160:  # small tiles keep every SM busy to the end
        return GroupedTile(2, 1, 256, 128, 227, 1)
    if mean > (96 if has_fast_memory else 160):  # compute-bound: large tiles read least from L2
        width = 144 if k <= MAX_FAST_ACCUMULATION else 128  # which has registers for promotion
        multicasts = mean > 320 if k > 512 else not has_fast_memory
        return GroupedTile(2, 2, width, width, 227, 1, cluster=1 + multicasts)
    # Memory-bound. Both GEMMs get this kernel, as the second is 3 µs faster after the same code.
    capacity = 128 if mean <= 32 or k < 2048 else 192 if mean <= 96 else 256
    return GroupedTile(2, 1, 256, capacity, 227, 1)


def choose_for_w8a16(rows: int, experts: int) -> GroupedTile:
    """Like `choose`, for 16-bit activations, which leave room for fewer pipeline stages."""
    mean = rows / experts
    if mean > 96:  # each tile dequantizes its weights again, so use the widest tiles
        return GroupedTile(2, 2, 144, 144 if mean > 160 else 128, 227, 1)
    if 0.25 < mean <= 16:  # twice the warps on an SM hide the dequantizer's latency
        # From two rows for each expert, the router chooses about seven in eight of them.
        return GroupedTile(2, 1, 32, 16 if mean <= 2 else 32, 113, 2, 32 if mean >= 2 else 0)
    return GroupedTile(2, 1, 128, 80 if 0.25 < mean <= 64 else 128, 227, 1)
