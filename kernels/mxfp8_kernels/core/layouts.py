"""Memory layouts of a packed weight's elements and scales. Each backend names those it reads.

A layout can `store` a range of rows in place, which weight updates rely on, and `load` them back.
The rows of a stack of experts are numbered consecutively, expert after expert. CPU offloading may
leave the scales on another device than the elements.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mxfp8_kernels.core.integers import ceil_div

TILE = 128  # the weight rows and columns under one tile of swizzled scales, or one folded block
_ELEMENTS_AT_ONCE = 1 << 26
_FOUR_BIT_ITEMS = {torch.uint8: 2, torch.int32: 8}  # MXFP4 is stored as uint8, INT4 as int32


class Rows(NamedTuple):
    """Some rows of a weight in no special layout: elements in order, scales [rows, groups]."""

    data: Tensor
    scales: Tensor


def row_spans(rows: int, k: int) -> list[slice]:
    """Cut rows into chunks that bound temporary memory. No cut falls inside a 128-row block."""
    step = TILE * max(1, _ELEMENTS_AT_ONCE // (TILE * k))
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


def elements_per_item(dtype: torch.dtype) -> int:
    """How many weights one item of a tensor of this type holds."""
    return _FOUR_BIT_ITEMS.get(dtype, 1)


def nibbles(data: Tensor) -> Tensor:
    """Unpack 4-bit codes to one per byte, the low nibble of each byte first."""
    raw = data.view(torch.uint8)
    return torch.stack((raw & 15, raw >> 4), -1).flatten(-2)


class Plain:
    """Row-major elements, and E8M0 scale bytes [..., N, K / 32]. The base of every layout."""

    row_multiple = 1  # how many rows share a scale, and so must be written together

    def new_scales(self, shape: tuple[int, ...], where: torch.device) -> Tensor:
        return torch.zeros((*shape[:-1], shape[-1] // 32), dtype=torch.uint8, device=where)

    def check_place(self, data: Tensor, place: slice) -> None:
        """Raise ValueError if these rows share a scale with rows outside `place`."""

    def store(self, data: Tensor, scales: Tensor, first: int, rows: Rows) -> None:
        place = slice(first, first + len(rows.data))
        self.check_place(data, place)
        self._store_scales(data, scales, place, rows.scales)
        data.flatten(0, -2)[place].copy_(self._reorder(rows.data, back=False))

    def load(self, data: Tensor, scales: Tensor, place: slice) -> Rows:
        elements = self._reorder(data.flatten(0, -2)[place], back=True)
        return Rows(elements, self._load_scales(data, scales, place).to(data.device))

    def _reorder(self, data: Tensor, back: bool) -> Tensor:
        return data

    def _store_scales(self, data: Tensor, scales: Tensor, place: slice, new: Tensor) -> None:
        self._load_scales(data, scales, place).copy_(new)

    def _load_scales(self, data: Tensor, scales: Tensor, place: slice) -> Tensor:
        return scales.flatten(0, -2)[place]


class Folded(Plain):
    """One float32 scale per row: [..., N]."""

    def new_scales(self, shape: tuple[int, ...], where: torch.device) -> Tensor:
        return torch.ones(shape[:-1], dtype=torch.float32, device=where)

    def _load_scales(self, data: Tensor, scales: Tensor, place: slice) -> Tensor:
        return scales.view(-1, 1)[place]


class FoldedBlocks(Plain):
    """One float32 scale per 128 x 128 block: [..., ceil(N / 128), K / 128].

    For experts N must be a multiple of 128, so that no block spans two experts.
    """

    row_multiple = TILE

    def __init__(self, used_by: str) -> None:
        self._used_by = used_by  # for the error message

    def check_place(self, data: Tensor, place: slice) -> None:
        if place.start % TILE or (place.stop % TILE and place.stop != data.shape[:-1].numel()):
            raise ValueError(
                f"rows {place.start} to {place.stop} arrive by themselves, but {self._used_by} "
                f"gives every {TILE} rows one scale. Use backend auto"
            )

    def new_scales(self, shape: tuple[int, ...], where: torch.device) -> Tensor:
        *experts, n, k = shape
        blocks = (*experts, ceil_div(n, TILE), k // TILE)
        return torch.ones(blocks, dtype=torch.float32, device=where)

    def _store_scales(self, data: Tensor, scales: Tensor, place: slice, new: Tensor) -> None:
        scales.flatten(0, -2)[place.start // TILE : ceil_div(place.stop, TILE)].copy_(new[::TILE])

    def _load_scales(self, data: Tensor, scales: Tensor, place: slice) -> Tensor:
        rows = torch.arange(place.start, place.stop, device=scales.device)
        return scales.flatten(0, -2)[rows // TILE]


class _Scattered(Plain):
    """E8M0 bytes in 4-byte words along K, zero-padded to whole words. Subclasses order them."""

    _padded_to: int  # the multiple of rows that each expert's scales have

    def _words(self, scales: Tensor, expert: Tensor, row: Tensor) -> tuple[Tensor, Any]:
        """A view of `scales`, and an index into it that gives those rows as [rows, words, 4]."""
        raise NotImplementedError

    def _stored_rows(self, data: Tensor, place: slice, where: torch.device) -> Tensor:
        return torch.arange(place.start, place.stop, device=where)

    def _find(self, data: Tensor, scales: Tensor, place: slice) -> tuple[Tensor, Any]:
        rows, n = self._stored_rows(data, place, scales.device), data.shape[-2]
        return self._words(scales if data.ndim == 3 else scales[None], rows // n, rows % n)

    def _store_scales(self, data: Tensor, scales: Tensor, place: slice, new: Tensor) -> None:
        view, index = self._find(data, scales, place)
        view[index] = F.pad(new, (0, -new.shape[1] % 4)).view(len(new), -1, 4).to(view.device)
        # Released memory and SGLang's weight check leave noise in the padding, and that check
        # then compares it. The write of an expert's last row therefore clears it.
        n, where = data.shape[-2], scales.device
        if n % self._padded_to and place.start // n < place.stop // n:
            experts = torch.arange(place.start // n, place.stop // n, device=where)[:, None]
            padding = torch.arange(n, n + -n % self._padded_to, device=where)
            view, index = self._words(scales if data.ndim == 3 else scales[None], experts, padding)
            view[index] = 0

    def _load_scales(self, data: Tensor, scales: Tensor, place: slice) -> Tensor:
        view, index = self._find(data, scales, place)
        return view[index].flatten(1)[:, : data.shape[-1] // 32]


class Swizzled(_Scattered):
    """Scales for Blackwell's tensor cores: [..., N / 128, K / 128, row % 32, row // 32, 4]."""

    _padded_to = TILE

    def new_scales(self, shape: tuple[int, ...], where: torch.device) -> Tensor:
        *experts, n, k = shape
        tiles = (*experts, ceil_div(n, TILE), ceil_div(k, TILE), 32, 4, 4)
        return torch.zeros(tiles, dtype=torch.uint8, device=where)

    def _words(self, scales: Tensor, expert: Tensor, row: Tensor) -> tuple[Tensor, Any]:
        return scales.permute(0, 1, 4, 3, 2, 5), (expert, row // TILE, row % TILE // 32, row % 32)


class Shuffled(Swizzled):
    """For TRT-LLM's kernels: swizzled scales, after a permutation of each expert's rows.

    Row 4 i + j of every 32 moves to 8 j + i. Before that, `gated` weights, whose halves are gate
    and up, are interleaved as up 0, gate 0, up 1, gate 1 and so on.
    """

    def __init__(self, gated: bool = False) -> None:
        self._gated = gated

    def _moved(self, row: Tensor, n: int) -> Tensor:
        if self._gated:
            row = torch.where(row < n // 2, 2 * row + 1, 2 * row - n)
        return row // 32 * 32 + row % 4 * 8 + row % 32 // 4

    def _stored_rows(self, data: Tensor, place: slice, where: torch.device) -> Tensor:
        rows, n = torch.arange(place.start, place.stop, device=where), data.shape[-2]
        return rows // n * n + self._moved(rows % n, n)

    def store(self, data: Tensor, scales: Tensor, first: int, rows: Rows) -> None:
        place = slice(first, first + len(rows.data))
        self._store_scales(data, scales, place, rows.scales)
        index, elements = self._stored_rows(data, place, data.device), rows.data.view(torch.uint8)
        data.view(torch.uint8).flatten(0, -2)[index] = elements.to(data.device)

    def load(self, data: Tensor, scales: Tensor, place: slice) -> Rows:
        index = self._stored_rows(data, place, data.device)
        elements = data.view(torch.uint8).flatten(0, -2)[index].view(data.dtype)
        return Rows(elements, self._load_scales(data, scales, place).to(data.device))


class Transposed(_Scattered):
    """Scales for DeepGEMM on Blackwell: [..., K / 128, N, 4], with N padded to 16 bytes."""

    _padded_to = 4

    def new_scales(self, shape: tuple[int, ...], where: torch.device) -> Tensor:
        *experts, n, k = shape
        words = (*experts, ceil_div(k, TILE), 4 * ceil_div(n, 4), 4)
        return torch.zeros(words, dtype=torch.uint8, device=where)

    def _words(self, scales: Tensor, expert: Tensor, row: Tensor) -> tuple[Tensor, Any]:
        return scales.transpose(1, 2), (expert, row)


class Interleaved(Plain):
    """Plain scales, and elements permuted along K to match the MMA's register fragments.

    Of every four 32-bit words, slot j in half h of word i holds element 8 j + 2 i + h. One shift
    and mask of a word then gives one register of the 16-bit operand.
    """

    def _reorder(self, data: Tensor, back: bool) -> Tensor:
        if data.itemsize == 2:
            return data
        packed = elements_per_item(data.dtype) > 1
        codes, slots = (nibbles(data), 4) if packed else (data.view(torch.uint8), 2)
        groups = codes.reshape(len(data), -1, *((8, slots) if back else (slots, 8)))
        codes = groups.transpose(2, 3).flatten(1)
        if packed:
            codes = codes[:, ::2] | codes[:, 1::2] << 4
        return codes.view(data.dtype)


_DEFAULTS = {"exact": Plain(), "weight-only": Plain(), "folded": Folded()}
# By compute mode and backend name. The registry fills it, because kernels and `PackedTensor` need
# to look up layouts but cannot import the backends.
_DECLARED: dict[tuple[str, str], Plain] = {}


def declare_layouts(backend: str, by_compute: Mapping[str, Plain]) -> None:
    _DECLARED.update({(compute, backend): layout for compute, layout in by_compute.items()})


def layout_of(compute: str, backend: str) -> Plain:
    return _DECLARED.get((compute, backend)) or _DEFAULTS[compute]
