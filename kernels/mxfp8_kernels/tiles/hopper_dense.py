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
_TOKEN_BYTES = 128  # in one stage
_SHARED_BYTES = 228 * 1024  # of a multiprocessor. Each block costs 1024 more than it asks for
_MOST_STAGES = 32
# A cluster cannot span the chip's partitions, so larger ones leave some multiprocessors idle.
_USABLE = {3: 0.89, 4: 0.91, 6: 0.78}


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
    lookahead: int  # how many blocks of K ahead of the ring the weights are fetched into L2

    @property
    def w8a16(self) -> bool:
        return False

    @property
    def block_k(self) -> int:
        return _TOKEN_BYTES // (1 + self.w8a16)

    @property
    def rows(self) -> int:
        return self.width if self.swap_ab else 64 * self.groups

    @property
    def tokens(self) -> int:
        return 64 * self.groups if self.swap_ab else self.width

    @property
    def stage_bytes(self) -> int:
        return self.rows * self.block_k + self.tokens * _TOKEN_BYTES

    @property
    def shared_bytes(self) -> int:
        """As csrc/dense.cuh lays it out."""
        ring = self.stages * self.stage_bytes
        small = 4 * self.groups * self.width * (1 + self.swap_ab) + 512
        if self.split_k > 1:
            return max(ring, 4 * self.tokens * (self.rows + 4)) + small
        return ring + self.groups * self.width // self.passes * 128 + small

    def fits(self, k: int) -> bool:
        if self[:3] not in KERNELS or min(self[3:-1]) < 1 or not 0 <= self.lookahead <= 64:
            return False
        if self.w8a16 and (self.swap_ab or k % self.block_k):
            return False
        k_blocks, sharers = ceil_div(k, self.block_k), self.cluster_n * self.cluster_m
        has_room_to_carry = self.groups < 3 or self.width <= 160
        return (
            2 <= self.stages <= _MOST_STAGES
            and self.ctas_per_sm <= 4
            and self.split_k <= (1 if self.swap_ab or sharers > 1 else k_blocks)
            and self.split_k * sharers <= 8
            and self.rows % (16 * self.cluster_m) == 0
            and self.tokens % (8 * self.cluster_n) == 0
            and self.passes <= 2 - self.swap_ab
            and self.tokens % (8 * self.passes) == 0
            and self.shared_bytes + 1024 <= _SHARED_BYTES
            and (
                self.w8a16
                or has_room_to_carry
                or ceil_div(k_blocks, self.split_k) * self.block_k <= MAX_FAST_ACCUMULATION
            )
        )


class W8A16Tile(HopperTile):
    """For 16-bit tokens and MXFP8 weights."""

    @property
    def w8a16(self) -> bool:
        return True


def _deepest(tile: HopperTile, share: int) -> HopperTile:
    """With as many stages as fit if `share` blocks are to have room on one multiprocessor."""
    rest = tile._replace(stages=_MOST_STAGES).shared_bytes - _MOST_STAGES * tile.stage_bytes
    stages = (_SHARED_BYTES // share - 2048 * (share > 1) - 1024 - rest) // tile.stage_bytes
    return tile._replace(stages=min(stages, _MOST_STAGES))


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
        across = ceil_div(m, plain.tokens)
        tiles = ceil_div(n, plain.rows) * across
        room = device.sm_count * (2 if width <= 64 else 1)
        clusters = [(split_k, 1, 1) for split_k in (2, 3, 4, 6) if tiles * split_k <= room]
        clusters += [(1, 1, 1), (1, 2, 1), (1, 4, 1)][: 3 if m >= 64 else 1]
        clusters += [(1, 1, 2), (1, 2, 2), (1, 1, 4)][: (across > 1) * 2 + (across > 3)]
        shares = (1, 2, 3) if width <= 32 else (1, 2) if width <= 64 or groups == 1 else (1,)
        for cluster, share, passes in product(clusters, shares, (1, 2)[: 1 + (width >= 128)]):
            launched = share if cluster[0] == 1 and tiles > device.sm_count else 1
            tile = _deepest(kind(groups, width, swap_ab, 2, *cluster, passes, launched, 0), share)
            gains_a_stage = tile.stages > _deepest(tile._replace(passes=1), share).stages
            if tile.stages > 2 and tile.fits(k) and (passes == 1 or gains_a_stage):
                yield tile


def _smooth_max(power: float, *times: float) -> float:
    return float(sum(time**power for time in times) ** (1 / power))


def predicted_microseconds(device: Device, tile: HopperTile, m: int, n: int, k: int) -> float:
    """For ranking tiles. The constants are fitted to `mxfp8 tune`'s timings on an H100."""
    groups, width, _, stages, split_k, cluster_n, cluster_m, passes, ctas_per_sm, _ = tile
    across = ceil_div(m, tile.tokens * cluster_m)
    blocks = ceil_div(n, tile.rows * cluster_n) * cluster_n * across * cluster_m * split_k
    usable = int(device.sm_count * _USABLE.get(split_k * cluster_n * cluster_m, 1.0))
    active, per_sm = min(blocks, usable), ceil_div(blocks, usable)
    room = _SHARED_BYTES // (tile.shared_bytes + 1024)
    together = min(per_sm, room if split_k > 1 else ctas_per_sm)
    rounds, leaves_no_room = ceil_div(per_sm, together), room <= together
    bytes_from_l2 = (
        0.087 * tile.rows * tile.block_k / cluster_m
        + 0.0715 * tile.tokens * _TOKEN_BYTES / cluster_n
    )
    least_width, loop = (105, 0.22) if tile.w8a16 else (45.5, 0.102)
    stage = _smooth_max(
        3.32,
        0.00117 * groups * max(width, least_width),  # the tensor core, or feeding it
        0.67 / (stages - 1) / together,  # a load's latency
        1e-6 * active * bytes_from_l2,
        loop / together,
    )
    work = per_sm * (
        ceil_div(ceil_div(k, tile.block_k), split_k) * stage + 0.00275 * groups * width
    )
    work *= 1 + 0.0167 * (together > 1)
    work += rounds * (0.04 + 0.224 * (passes - 1)) + 1.85 + 0.152 * leaves_no_room
    in_flight = active * together * (stages - 1) * tile.rows * tile.block_k / across / cluster_m
    memory = 3.57e-7 * n * k * (1 + 1.18e6 / in_flight + 0.216 * (across > 1)) + 0.342
    adding = rounds * (0.0118 * groups * width + 0.43 * split_k + 0.15 * leaves_no_room)
    sharing = 0.87 * (cluster_n > 1) + 0.429 * (cluster_m > 1)
    return _smooth_max(4.96, work, memory) + adding * (split_k > 1) + sharing


def best_guess(
    device: Device, m: int, n: int, k: int, gated: bool, kind: type[HopperTile] = HopperTile
) -> HopperTile:
    tiles = candidates(device, m, n, k, gated, kind)
    return min(tiles, key=lambda tile: predicted_microseconds(device, tile, m, n, k))
