"""The tiles of the Hopper dense GEMM: which are compiled, and which can run a given shape."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from mxfp8_kernels.core.device import Device
from mxfp8_kernels.core.integers import ceil_div
from mxfp8_kernels.formats import MAX_FAST_ACCUMULATION

_WIDTHS = {  # the WGMMA widths that are compiled, by the number of consumer warpgroups
    1: (8, 16, 32, 64, 96, 128),
    2: (8, 16, 32, 64, 96, 128, 160, 176, 208, 256),
    3: (8, 16, 32, 64, 96, 128, 160, 192),
}
# (groups, width, tokens_as_a) of each compiled kernel. A tile's other fields are launch arguments.
KERNELS = (
    *((groups, width, 0) for groups, widths in _WIDTHS.items() for width in widths),
    *((2, width, 1) for width in (96, 160, 224)),
)
TOKEN_BYTES = 128  # of each token, in one pipeline stage
SM_SHARED_BYTES = 228 * 1024
RESERVED_SHARED_BYTES = 1024  # what CUDA adds to the shared memory that a CTA asks for
_MAX_STAGES = 32


def kernels_for(w8a16: bool) -> list[tuple[int, int, int]]:
    """The kernels of the FP8 or the W8A16 library.

    W8A16 cannot use `tokens_as_a`. It dequantizes weights in registers, and WGMMA reads only its
    64-row operand from registers.
    """
    return [kernel for kernel in KERNELS if not (w8a16 and kernel[2])]


class HopperTile(NamedTuple):
    """A launch configuration. Tables store the fields by position, so their order is fixed.

    By default the weights are WGMMA's 64-row operand, so a tile can be as narrow as 8 tokens.
    """

    groups: int  # consumer warpgroups, each with 64 weight rows
    width: int  # WGMMA's N, in tokens
    tokens_as_a: int  # 1 undoes swap-AB: warpgroups hold tokens, and `width` counts weight rows
    stages: int  # of the shared-memory pipeline
    split_k: int  # CTAs of a cluster that each accumulate a part of K
    cluster_n: int  # CTAs along N, which share their tokens by TMA multicast
    cluster_m: int  # CTAs along M, which share their weights by TMA multicast
    passes: int  # 2 stores the result in two halves, which frees shared memory for stages
    ctas_per_sm: int  # the most persistent CTAs that are launched per SM
    lookahead: int  # how many K steps ahead of the pipeline weights are prefetched into L2

    @property
    def w8a16(self) -> bool:
        return False

    @property
    def block_k(self) -> int:
        return TOKEN_BYTES // (1 + self.w8a16)

    @property
    def rows(self) -> int:
        return self.width if self.tokens_as_a else 64 * self.groups

    @property
    def tokens(self) -> int:
        return 64 * self.groups if self.tokens_as_a else self.width

    @property
    def stage_bytes(self) -> int:
        return self.rows * self.block_k + self.tokens * TOKEN_BYTES

    @property
    def shared_bytes(self) -> int:
        """A CTA's shared memory. This must agree with the layout in cuda/hopper/csrc/dense.cuh."""
        pipeline = self.stages * self.stage_bytes
        small = 4 * self.groups * self.width * (1 + self.tokens_as_a) + 512
        if self.split_k > 1:
            return max(pipeline, 4 * self.tokens * (self.rows + 4)) + small
        return pipeline + self.groups * self.width // self.passes * 128 + small

    def fits(self, k: int) -> bool:
        """Whether a compiled kernel can run this tile on a weight with k columns."""
        if self[:3] not in KERNELS or min(self[3:-1]) < 1 or not 0 <= self.lookahead <= 64:
            return False
        if self.w8a16 and (self.tokens_as_a or k % self.block_k):
            return False
        k_blocks, multicast = ceil_div(k, self.block_k), self.cluster_n * self.cluster_m
        can_promote = self.groups < 3 or self.width <= 160
        return (
            2 <= self.stages <= _MAX_STAGES
            and self.ctas_per_sm <= 4
            and self.split_k <= (1 if self.tokens_as_a or multicast > 1 else k_blocks)
            and self.split_k * multicast <= 8
            and self.rows % (16 * self.cluster_m) == 0
            and self.tokens % (8 * self.cluster_n) == 0
            and self.passes <= 2 - self.tokens_as_a
            and self.tokens % (8 * self.passes) == 0
            and self.shared_bytes + RESERVED_SHARED_BYTES <= SM_SHARED_BYTES
            and (
                self.w8a16
                or can_promote
                or ceil_div(k_blocks, self.split_k) * self.block_k <= MAX_FAST_ACCUMULATION
            )
        )


class W8A16Tile(HopperTile):
    """A tile of the weight-only kernel, which takes 16-bit activations and MXFP8 weights."""

    @property
    def w8a16(self) -> bool:
        return True


def _deepest(tile: HopperTile, resident: int) -> HopperTile:
    """The tile with the most pipeline stages that let `resident` CTAs fit on one SM."""
    rest = tile._replace(stages=_MAX_STAGES).shared_bytes - _MAX_STAGES * tile.stage_bytes
    room = SM_SHARED_BYTES // resident - 2048 * (resident > 1) - RESERVED_SHARED_BYTES - rest
    return tile._replace(stages=min(room // tile.stage_bytes, _MAX_STAGES))


def candidates(
    device: Device, m: int, n: int, k: int, gated: bool, kind: type[HopperTile] = HopperTile
) -> Iterator[HopperTile]:
    """The tiles that could be the fastest for x [m, k] @ w [n, k].T.

    `gated` asks for an activation in the epilogue, which kernels with `tokens_as_a` lack.
    """
    for groups, width, tokens_as_a in KERNELS:
        plain = kind(groups, width, tokens_as_a, 2, 1, 1, 1, 1, 1, 0)
        widest = next((width for width in _WIDTHS[groups] if width >= m), _WIDTHS[groups][-1])
        narrowest = min(widest // 4, 64 if m <= 1024 else 128)
        if not narrowest <= plain.tokens <= widest or (tokens_as_a and gated):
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
                kind(groups, width, tokens_as_a, 2, *cluster, passes, launched, 0), resident
            )
            gains_a_stage = tile.stages > _deepest(tile._replace(passes=1), resident).stages
            if tile.stages > 2 and tile.fits(k) and (passes == 1 or gains_a_stage):
                yield tile
