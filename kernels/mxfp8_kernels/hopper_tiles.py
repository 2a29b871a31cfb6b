"""The tiles of the CUDA dense GEMM: which exist, which fit a shape, and which should be fastest."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from mxfp8_kernels.device import Device
from mxfp8_kernels.formats import MAX_FAST_ACCUMULATION

# By warpgroups, the token counts that there is a kernel for.
WIDTHS = {
    1: (8, 16, 32, 64, 96, 128),
    2: (8, 16, 32, 64, 96, 128, 160, 176, 208, 256),
    3: (8, 16, 32, 64, 96, 128, 160, 192),
}
_BLOCK_K = 128
_SHARED_BYTES = 228 * 1024  # of a multiprocessor. Each block costs 1024 more than it asks for
_MOST_STAGES = 32
# A cluster cannot span the chip's partitions, so larger ones leave some multiprocessors idle.
_USABLE = {3: 0.89, 4: 0.91, 6: 0.78}


class HopperTile(NamedTuple):
    groups: int  # warpgroups, of 64 weight rows each
    tokens: int
    stages: int
    splits: int  # of K, over a cluster
    cluster_n: int  # blocks that share a load of tokens
    cluster_m: int  # blocks that share a load of weights
    passes: int  # 2 stores the result in halves, which leaves more room for stages
    blocks_per_sm: int  # the most that are launched
    lookahead: int  # how many blocks of K ahead of the ring the weights are fetched into L2

    @property
    def stage_bytes(self) -> int:
        return (64 * self.groups + self.tokens) * _BLOCK_K

    @property
    def shared_bytes(self) -> int:
        """As csrc/dense.cuh lays it out."""
        ring, small = self.stages * self.stage_bytes, 4 * self.groups * self.tokens + 512
        if self.splits > 1:
            return max(ring, 4 * self.tokens * (64 * self.groups + 4)) + small
        return ring + self.groups * self.tokens // self.passes * 128 + small

    def fits(self, k: int) -> bool:
        k_blocks, sharers = -(-k // _BLOCK_K), self.cluster_n * self.cluster_m
        has_room_to_carry = self.groups < 3 or self.tokens <= 160
        return (
            self.tokens in WIDTHS.get(self.groups, ())
            and min(self[:-1]) >= 1
            and self.lookahead >= 0
            and 2 <= self.stages <= _MOST_STAGES
            and self.splits <= k_blocks
            and 1 in (self.splits, sharers)
            and self.splits * sharers <= 8
            and 4 * self.groups % self.cluster_m == 0
            and self.tokens % (8 * self.cluster_n) == 0
            and self.passes <= 2
            and self.tokens % (8 * self.passes) == 0
            and self.shared_bytes + 1024 <= _SHARED_BYTES
            and (
                has_room_to_carry or -(-k_blocks // self.splits) * _BLOCK_K <= MAX_FAST_ACCUMULATION
            )
        )


def _deepest(tile: HopperTile, share: int) -> HopperTile:
    """With as many stages as fit if `share` blocks are to have room on one multiprocessor."""
    rest = tile._replace(stages=_MOST_STAGES).shared_bytes - _MOST_STAGES * tile.stage_bytes
    stages = (_SHARED_BYTES // share - 2048 * (share > 1) - 1024 - rest) // tile.stage_bytes
    return tile._replace(stages=min(stages, _MOST_STAGES))


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def candidates(device: Device, m: int, n: int, k: int) -> Iterator[HopperTile]:
    """The tiles that could be the fastest for a shape."""
    for groups, widths in WIDTHS.items():
        widest = next((tokens for tokens in widths if tokens >= m), widths[-1])
        narrowest = min(widest // 4, 64 if m <= 1024 else 128)
        for tokens in (tokens for tokens in widths if narrowest <= tokens <= widest):
            across = _ceil(m, tokens)
            tiles = _ceil(n, 64 * groups) * across
            room = device.multiprocessors * (2 if tokens <= 64 else 1)
            clusters = [(splits, 1, 1) for splits in (2, 3, 4, 6) if tiles * splits <= room]
            clusters += [(1, 1, 1), (1, 2, 1), (1, 4, 1)][: 3 if m >= 64 else 1]
            clusters += [(1, 1, 2), (1, 2, 2), (1, 1, 4)][: (across > 1) * 2 + (across > 3)]
            shares = (1, 2, 3) if tokens <= 32 else (1, 2) if tokens <= 64 or groups == 1 else (1,)
            for cluster, share, passes in product(clusters, shares, (1, 2)[: 1 + (tokens >= 128)]):
                several = cluster[0] == 1 and tiles > device.multiprocessors
                tile = HopperTile(groups, tokens, 2, *cluster, passes, share if several else 1, 0)
                tile = _deepest(tile, share)
                gains_a_stage = tile.stages > _deepest(tile._replace(passes=1), share).stages
                if tile.stages > 2 and tile.fits(k) and (passes == 1 or gains_a_stage):
                    yield tile


def _smooth_max(power: float, *times: float) -> float:
    return float(sum(time**power for time in times) ** (1 / power))


def predicted_microseconds(device: Device, tile: HopperTile, m: int, n: int, k: int) -> float:
    """For ranking tiles. The constants are fitted to `mxfp8 tune`'s timings on an H100."""
    groups, tokens, stages, splits, cluster_n, cluster_m, passes, blocks_per_sm, _ = tile
    across = _ceil(m, tokens * cluster_m)
    blocks = _ceil(n, 64 * groups * cluster_n) * cluster_n * across * cluster_m * splits
    usable = int(device.multiprocessors * _USABLE.get(splits * cluster_n * cluster_m, 1.0))
    active, per_sm = min(blocks, usable), _ceil(blocks, usable)
    room = _SHARED_BYTES // (tile.shared_bytes + 1024)
    together = min(per_sm, room if splits > 1 else blocks_per_sm)
    rounds, leaves_no_room = _ceil(per_sm, together), room <= together
    stage = _smooth_max(
        3.92,
        0.00118 * groups * max(tokens, 24.3),
        1.47e-6 * tile.stage_bytes,
        0.267 / (stages - 1) / together,
        1.01e-7 * active * (64 * groups / cluster_m + tokens / cluster_n) * _BLOCK_K,
        0.11 / together,
    )
    work = per_sm * (_ceil(_ceil(k, _BLOCK_K), splits) * stage + 0.00117 * groups * tokens)
    work += rounds * (0.192 + 0.258 * (passes - 1)) + 2.35 + 0.307 * leaves_no_room
    in_flight = active * together * (stages - 1) * groups * 64 * _BLOCK_K / across / cluster_m
    memory = 2.9e-7 * n * k * (1 + 1.5e6 / in_flight) + 0.336
    adding = (splits > 1) * rounds * (0.01 * groups * tokens + 0.164 * splits)
    return _smooth_max(3.44, work, memory) + adding + 0.6 * (cluster_n * cluster_m > 1)


def best_guess(device: Device, m: int, n: int, k: int) -> HopperTile:
    tiles = candidates(device, m, n, k)
    return min(tiles, key=lambda tile: predicted_microseconds(device, tile, m, n, k))
