"""The tiles of the CUTLASS grouped GEMM, and which one a problem gets."""

from typing import NamedTuple

# The first three fields of each tile that there is a kernel for. The slowest to build is first.
KERNELS = ((2, 1, 256), (2, 2, 128), (1, 1, 32))
W8A16_KERNELS = ((2, 2, 144), (2, 1, 128))


class GroupedTile(NamedTuple):
    groups: int  # warpgroups
    slabs: int  # of 64 weight rows, in each group
    widest: int  # the most tokens that the kernel has registers for
    capacity: int  # and that its stages have room for. An expert with more gets several tiles
    shared_kib: int  # which is filled with stages
    ctas_per_sm: int


def choose(rows: int, experts: int, k: int) -> GroupedTile:
    """By timings on an H100. The host knows only the mean, so there is room for a busy expert."""
    mean = rows / experts
    if mean <= 8:  # half of the shared memory, so that the second GEMM loads during the first
        return GroupedTile(1, 1, 32, 16 if mean <= 2 else 32, 113, 2)
    if mean > 160 and k > 256:  # bound by arithmetic; these tiles ask L2 for the fewest tokens
        return GroupedTile(2, 2, 128, 128, 227, 1)
    # Bound by memory. A short K ends tiles often, and wants deep stages to load through that.
    capacity = 128 if mean <= 32 or 256 < k < 2048 else 192 if mean <= 96 else 256
    return GroupedTile(2, 1, 256, capacity, 227, 1)


def choose_for_w8a16(rows: int, experts: int) -> GroupedTile:
    """The same for 16-bit tokens, which leave room for fewer stages."""
    mean = rows / experts
    if mean > 96:  # every tile decodes its weights anew, so they are as wide as registers allow
        return GroupedTile(2, 2, 144, 144 if mean > 160 else 128, 227, 1)
    return GroupedTile(2, 1, 128, 80 if 0.25 < mean <= 64 else 128, 227, 1)
