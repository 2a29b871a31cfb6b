"""The tiles of the CUDA dense GEMM: which exist, which fit a shape, and which should be fastest."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from mxfp8_kernels.core.device import Device
from mxfp8_kernels.core.integers import ceil_div
from mxfp8_kernels.formats import MAX_FAST_ACCUMULATION

_WIDTHS = {
    1: (8, 16, 32, 64, 96, 128),
    2: (8, 16, 32, 64, 96, 128, 160, 176, 208, 256),
    3: (8, 16, 32, 64, 96, 128, 160, 192),
}
# The first three fields of each tile that there is a kernel for.
KERNELS = (
    *((groups, width, 0) for groups, widths in _WIDTHS.items() for width in widths),
    *((2, width, 1) for width in (96, 160, 224)),
)
TOKEN_BYTES = 128  # of each token, in one pipeline stage
SM_SHARED_BYTES = 228 * 1024
RESERVED_SHARED_BYTES = 1024  # what CUDA adds to the shared memory that a CTA asks for
_MAX_STAGES = 32


def kernels_for(w8a16: bool) -> list[tuple[int, int, int]]:
    """Only the tensor core's 64-row side can take decoded weights, from registers."""
    return [kernel for kernel in KERNELS if not (w8a16 and kernel[2])]


class HopperTile(NamedTuple):
    groups: int  # warpgroups, of 64 weight rows each
    width: int  # tokens
    swap_ab: int  # if 1, the groups hold tokens and the width counts weight rows
    stages: int
    split_k: int  # of K, over a cluster
    cluster_n: int  # blocks that share a load of tokens
    cluster_m: int  # blocks that share a load of weights
    passes: int  # 2 stores the result in halves, which leaves more room for stages
    ctas_per_sm: int  # the most that are launched
    lookahead: int  # how many blocks of K ahead of the pipeline the weights are fetched into L2

    @property
    def w8a16(self) -> bool:
        return False

    @property
    def block_k(self) -> int:
        return TOKEN_BYTES // (1 + self.w8a16)

    @property
    def rows(self) -> int:
        return self.width if self.swap_ab else 64 * self.groups

    @property
    def tokens(self) -> int:
        return 64 * self.groups if self.swap_ab else self.width

    @property
    def stage_bytes(self) -> int:
        return self.rows * self.block_k + self.tokens * TOKEN_BYTES

    @property
    def shared_bytes(self) -> int:
        """As csrc/dense.cuh lays it out."""
        pipeline = self.stages * self.stage_bytes
        small = 4 * self.groups * self.width * (1 + self.swap_ab) + 512
        if self.split_k > 1:
            return max(pipeline, 4 * self.tokens * (self.rows + 4)) + small
        return pipeline + self.groups * self.width // self.passes * 128 + small

    def fits(self, k: int) -> bool:
        if self[:3] not in KERNELS or min(self[3:-1]) < 1 or not 0 <= self.lookahead <= 64:
            return False
        if self.w8a16 and (self.swap_ab or k % self.block_k):
            return False
        k_blocks, multicast = ceil_div(k, self.block_k), self.cluster_n * self.cluster_m
        can_promote = self.groups < 3 or self.width <= 160
        return (
            2 <= self.stages <= _MAX_STAGES
            and self.ctas_per_sm <= 4
            and self.split_k <= (1 if self.swap_ab or multicast > 1 else k_blocks)
            and self.split_k * multicast <= 8
            and self.rows % (16 * self.cluster_m) == 0
            and self.tokens % (8 * self.cluster_n) == 0
            and self.passes <= 2 - self.swap_ab
            and self.tokens % (8 * self.passes) == 0
            and self.shared_bytes + RESERVED_SHARED_BYTES <= SM_SHARED_BYTES
            and (
                self.w8a16
                or can_promote
                or ceil_div(k_blocks, self.split_k) * self.block_k <= MAX_FAST_ACCUMULATION
            )
        )


class W8A16Tile(HopperTile):
    """For 16-bit tokens and MXFP8 weights."""

    @property
    def w8a16(self) -> bool:
        return True


def _deepest(tile: HopperTile, resident: int) -> HopperTile:
    """With as many stages as fit if `resident` blocks are to have room on one multiprocessor."""
    rest = tile._replace(stages=_MAX_STAGES).shared_bytes - _MAX_STAGES * tile.stage_bytes
    room = SM_SHARED_BYTES // resident - 2048 * (resident > 1) - RESERVED_SHARED_BYTES - rest
    return tile._replace(stages=min(room // tile.stage_bytes, _MAX_STAGES))


def candidates(
    device: Device, m: int, n: int, k: int, gated: bool, kind: type[HopperTile] = HopperTile
) -> Iterator[HopperTile]:
    """The tiles that could be the fastest for a shape."""
    for groups, width, swap_ab in KERNELS:
        plain = kind(groups, width, swap_ab, 2, 1, 1, 1, 1, 1, 0)
        widest = next((width for width in _WIDTHS[groups] if width >= m), _WIDTHS[groups][-1])
        narrowest = min(widest // 4, 64 if m <= 1024 else 128)
        if not narrowest <= plain.tokens <= widest or (swap_ab and gated):
            continue
        tiles_m = ceil_div(m, plain.tokens)
        tiles = ceil_div(n, plain.rows) * tiles_m
        room = device.sm_count * (2 if width <= 64 else 1)
        clusters = [(split_k, 1, 1) for split_k in (2, 3, 4, 6) if tiles * split_k <= room]
        clusters += [(1, 1, 1), (1, 2, 1), (1, 4, 1)][: 3 if m >= 64 else 1]
        clusters += [(1, 1, 2), (1, 2, 2), (1, 1, 4)][: (tiles_m > 1) * 2 + (tiles_m > 3)]
        residents = (1, 2, 3) if width <= 32 else (1, 2) if width <= 64 or groups == 1 else (1,)
        for cluster, resident, passes in product(clusters, residents, (1, 2)[: 1 + (width >= 128)]):
            launched = resident if cluster[0] == 1 and tiles > device.sm_count else 1
            tile = _deepest(
                kind(groups, width, swap_ab, 2, *cluster, passes, launched, 0), resident
            )
            gains_a_stage = tile.stages > _deepest(tile._replace(passes=1), resident).stages
            if tile.stages > 2 and tile.fits(k) and (passes == 1 or gains_a_stage):
                yield tile
