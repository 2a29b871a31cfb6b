"""Writes quantized safetensors files piece by piece, so that memory does not grow with the model.

Every output's file offset follows from the headers, so threads can read, quantize and write their
pieces independently.
"""

import json
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import zip_longest
from math import prod
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from mxfp8_kernels.host import BLOCK, E4M3, E8M0_NAN, reference
from mxfp8_plugin.checkpoint.files import DTYPES, CheckpointError, Entry

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
# Source bytes per piece: small enough for the CPU's cache, or large enough to keep a GPU busy.
_PIECE_BYTES = {"cpu": 1 << 20, "cuda": 16 << 20}
# A transposed piece takes K reads, one system call each, so a larger piece makes fewer calls.
_TRANSPOSED_PIECE_BYTES = 4 << 20
_MAX_THREADS = 8


class Output(NamedTuple):
    """A tensor to write, made from a contiguous range of a source tensor's elements."""

    name: str
    shape: tuple[int, ...]
    source: Entry
    first_element: int = 0
    scale_name: str | None = None  # None means that the tensor is copied unquantized
    # N, if the source holds [K, N] matrices that must be transposed. Otherwise 0.
    source_columns: int = 0

    def tensors(self) -> list[tuple[str, torch.dtype, tuple[int, ...]]]:
        if self.scale_name is None:
            return [(self.name, self.source.dtype, self.shape)]
        scale_shape = (*self.shape[:-1], self.shape[-1] // BLOCK)
        return [(self.name, E4M3, self.shape), (self.scale_name, torch.uint8, scale_shape)]


class _Piece(NamedTuple):
    output: Output
    first: int  # the index of its first element in the output
    length: int
    file: Path
    offsets: list[int]  # of the output's tensors in the file


def _start_file(path: Path, outputs: Sequence[Output]) -> dict[str, int]:
    """Write the header, and return each tensor's offset in the file."""
    tensors = [tensor for output in outputs for tensor in output.tensors()]
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts, end = {}, 0
    # widest first aligns all
    for name, dtype, shape in sorted(tensors, key=lambda t: -t[1].itemsize):
        starts[name], end = end, end + prod(shape) * dtype.itemsize
        span = [starts[name], end]
        header[name] = {"dtype": _DTYPE_NAMES[dtype], "shape": shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    return {name: 8 + len(text) + start for name, start in starts.items()}


class Writer:
    def __init__(
        self, device: torch.device, rounding: str, advance: Callable[[int], object]
    ) -> None:
        """`advance` is called with the number of source bytes in each finished piece."""
        self._device, self._rounding, self._advance = device, rounding, advance
        self._piece_bytes = _PIECE_BYTES[device.type]
        self._buffer_bytes = max(self._piece_bytes, _TRANSPOSED_PIECE_BYTES)
        self._lock = threading.Lock()
        self._stopped = False

    def write(self, files: dict[Path, list[Output]]) -> None:
        threads = min(_MAX_THREADS, len(os.sched_getaffinity(0)))
        pieces = self._pieces(files)
        with ThreadPoolExecutor(threads) as pool:
            try:
                for worker in [pool.submit(self._work, pieces) for _ in range(threads)]:
                    worker.result()
            finally:
                self._stopped = True

    def _pieces(self, files: dict[Path, list[Output]]) -> Iterator[_Piece]:
        """Interleave the pieces of several files, since file systems serialize writes per file."""
        paths = list(files)
        for start in range(0, len(paths), _MAX_THREADS):
            group = [
                self._pieces_of(path, files[path]) for path in paths[start : start + _MAX_THREADS]
            ]
            for turn in zip_longest(*group):
                yield from filter(None, turn)

    def _pieces_of(self, path: Path, outputs: list[Output]) -> Iterator[_Piece]:
        offsets = _start_file(path, outputs)
        for output in outputs:
            size, total = output.source.dtype.itemsize, prod(output.shape)
            places = [offsets[name] for name, _, _ in output.tensors()]
            matrix, step = max(1, total), self._piece_bytes // size
            if output.source_columns:  # each piece is whole rows of one expert
                matrix, k = prod(output.shape[-2:]), output.shape[-1]
                step = k * max(1, self._buffer_bytes // (k * size))
            for start in range(0, total, matrix):
                for first in range(start, start + matrix, step):
                    yield _Piece(output, first, min(step, start + matrix - first), path, places)

    def _work(self, pieces: Iterator[_Piece]) -> None:
        on_gpu = self._device.type == "cuda"
        try:
            buffer = torch.empty(self._buffer_bytes, dtype=torch.uint8, pin_memory=on_gpu)
            with torch.cuda.stream(torch.cuda.Stream(self._device)) if on_gpu else nullcontext():
                while not self._stopped:
                    with self._lock:
                        piece = next(pieces, None)
                    if piece is None:
                        return
                    self._write_piece(piece, buffer)
        except BaseException:
            self._stopped = True
            raise

    def _write_piece(self, piece: _Piece, buffer: Tensor) -> None:
        source = piece.output.source
        size = source.dtype.itemsize
        raw, first = buffer[: piece.length * size], piece.output.first_element + piece.first
        if columns := piece.output.source_columns:
            k = piece.output.shape[-1]
            expert, row = divmod(first // k, columns)
            start = (expert * k * columns + row) * size
            source.read_runs_into(raw.view(k, -1), start, columns * size)
        else:
            source.read_into(raw, first * size)
        if piece.output.scale_name is None:
            results = [(raw, piece.first * size)]
        else:
            data, scales = self._quantize(raw, piece.output)
            results = [(data, piece.first), (scales, piece.first // BLOCK)]
        with piece.file.open("r+b") as file:
            for (content, within), offset in zip(results, piece.offsets, strict=True):
                file.seek(offset + within)
                file.write(content.numpy().data)
        with self._lock:
            self._advance(len(raw))

    def _quantize(self, raw: Tensor, output: Output) -> tuple[Tensor, Tensor]:
        """Quantize a piece, and return its elements and scales as views of `raw`.

        `raw` is reused because it is pinned when the device is a GPU.
        """
        # The reference quantizer runs on the GPU too: it needs no compiling, and file I/O is the
        # bottleneck.
        source = output.source
        values = raw.view(source.dtype).to(self._device, non_blocking=True)
        if output.source_columns:
            values = values.view(output.shape[-1], -1).t().flatten()
        q = reference.quantize(values, self._rounding)
        data, scales, _ = raw.tensor_split([len(values), len(values) + len(q.scales)])
        data.copy_(q.data.view(torch.uint8), non_blocking=True)
        scales.copy_(q.scales)
        if scales.numpy().max() == E8M0_NAN:
            raise CheckpointError(f"{source} holds NaN or Inf")
        return data, scales
