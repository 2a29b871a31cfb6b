"""Writes converted safetensors files piece by piece, so that memory does not grow with the model.

Every output's file offset follows from the headers, so threads can read, convert and write their
pieces independently.
"""

import json
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import zip_longest
from math import prod
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from mxfp8_kernels.host import BLOCK, E4M3, E8M0_NAN, Rows, dequantize_rows, reference
from mxfp8_plugin.checkpoint.files import DTYPES, CheckpointError
from mxfp8_plugin.checkpoint.parts import Part
from mxfp8_plugin.checkpoint.source import PlainTensor

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
# Bytes of floats per piece: small enough for the CPU's cache, or large enough to keep a GPU busy.
_PIECE_BYTES = {"cpu": 1 << 20, "cuda": 16 << 20}
# A transposed piece takes K system calls, so a larger piece makes fewer calls.
_TRANSPOSED_PIECE_BYTES = 4 << 20
_MAX_THREADS = 8
_HEAP_BYTES = 16 << 20
_SAMPLED_ROWS = 16  # measuring the error on every row would double the time


class Output(NamedTuple):
    """A tensor to write: `source` as it is, or with a `scale_name`, its `parts` in MXFP8."""

    name: str
    shape: tuple[int, ...]
    source: PlainTensor
    parts: Sequence[Part]
    scale_name: str | None = None

    @classmethod
    def plain(cls, source: PlainTensor) -> "Output":
        parts = () if source.is_stored else source.parts
        return cls(source.entry.name, source.entry.shape, source, parts)

    def tensors(self) -> list[tuple[str, torch.dtype, tuple[int, ...]]]:
        if self.scale_name is None:
            return [(self.name, self.source.entry.dtype, self.shape)]
        scale_shape = (*self.shape[:-1], self.shape[-1] // BLOCK)
        return [(self.name, E4M3, self.shape), (self.scale_name, torch.uint8, scale_shape)]

    @property
    def is_transposed(self) -> bool:
        return self.scale_name is None and self.source.transposed

    @property
    def source_bytes(self) -> int:
        return sum(part.nbytes for part in self.parts) if self.parts else self.source.entry.nbytes


class _Piece(NamedTuple):
    output: Output
    part: Part | None  # None for bytes that are copied
    place: range  # those bytes, or the part's rows among all of the output's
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
        # For each quantized weight that changed, the sums of its squared changes and values.
        self.squares: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        self._lock = threading.Lock()
        # A pool does not join a thread whose start was interrupted, so none works until all run.
        self._all_started, self._stopped = threading.Event(), False

    def write(self, files: dict[Path, list[Output]]) -> None:
        threads = min(_MAX_THREADS, len(os.sched_getaffinity(0)))
        pieces = self._pieces(files)
        # glibc keeps free memory up to twice the largest block that was ever freed. Without this
        # one, each piece's temporaries go back to the kernel, and the next piece faults them in.
        torch.empty(_HEAP_BYTES, dtype=torch.uint8)
        with ThreadPoolExecutor(threads) as pool:
            try:
                workers = [pool.submit(self._work, pieces) for _ in range(threads)]
                self._all_started.set()
                for worker in workers:
                    worker.result()
            finally:
                self._stopped = True
                self._all_started.set()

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
            places, first = [offsets[name] for name, _, _ in output.tensors()], 0
            if not output.parts:
                content = range(output.source.entry.nbytes)
                for start in content[:: self._piece_bytes]:
                    yield _Piece(output, None, content[start:][: self._piece_bytes], path, places)
            for part in output.parts:
                size = self._piece_bytes
                if part.transposed or output.is_transposed:
                    size = max(size, _TRANSPOSED_PIECE_BYTES)
                step = max(1, size // (part.sizes[1] * output.source.entry.dtype.itemsize))
                for start in range(0, len(part.rows), step):
                    piece = part._replace(rows=part.rows[start:][:step])
                    place = range(first, first := first + len(piece.rows))
                    yield _Piece(output, piece, place, path, places)

    def _work(self, pieces: Iterator[_Piece]) -> None:
        on_gpu = self._device.type == "cuda"
        self._all_started.wait()
        try:
            with torch.cuda.stream(torch.cuda.Stream(self._device)) if on_gpu else nullcontext():
                while not self._stopped:
                    with self._lock:
                        piece = next(pieces, None)
                    if piece is None:
                        return
                    self._write_piece(piece)
        except BaseException:
            self._stopped = True
            raise

    def _write_piece(self, piece: _Piece) -> None:
        with piece.file.open("r+b") as file:
            for offset, content in self._contents(piece):
                file.seek(offset)
                file.write(content)
        with self._lock:
            self._advance(len(piece.place) if piece.part is None else piece.part.nbytes)

    def _contents(self, piece: _Piece) -> Iterator[tuple[int, memoryview]]:
        """Each run of bytes that the piece writes, after its offset in the file."""
        output, part, first = piece.output, piece.part, piece.place.start
        if part is None:
            raw = torch.empty(len(piece.place), dtype=torch.uint8)
            output.source.entry.read_into(raw, first)
            yield piece.offsets[0] + first, raw.numpy().data
            return
        stored = part.read(self._device)
        if output.is_transposed:
            values, (_, k, n) = self._as_floats(output, part, stored), output.shape
            (expert, row), size = divmod(first, n), values.itemsize
            for column, run in enumerate(self._on_host(values.t()).numpy()):
                yield piece.offsets[0] + ((expert * k + column) * n + row) * size, run.data
            return
        results: Sequence[Tensor] = (
            [self._as_floats(output, part, stored)]
            if output.scale_name is None
            else self._as_mxfp8(output, part, stored)
        )
        for offset, result in zip(piece.offsets, map(self._on_host, results), strict=True):
            yield offset + first * result.shape[1], result.numpy().data

    def _on_host(self, matrix: Tensor) -> Tensor:
        raw = matrix.contiguous().view(-1).view(torch.uint8).view(len(matrix), -1)
        return (
            raw if raw.is_cpu else torch.empty_like(raw, device="cpu", pin_memory=True).copy_(raw)
        )

    def _as_floats(self, output: Output, part: Part, stored: Tensor | Rows) -> Tensor:
        exact, dtype = part.values(stored).float(), output.source.entry.dtype
        values = exact.to(dtype)
        if not torch.stack(values.aminmax()).isfinite().all():
            raise CheckpointError(
                f"{part.matrix.weight} holds NaN, or a value too large for {dtype}"
            )
        self._measure(output, exact, lambda rows: values[rows].float())
        return values

    def _as_mxfp8(self, output: Output, part: Part, stored: Tensor | Rows) -> Rows:
        if isinstance(stored, Rows) and (stored.data.dtype, stored.scales.dtype) == (
            E4M3,
            torch.uint8,
        ):
            return stored
        # The reference quantizer runs on the GPU too: it needs no compiling, and file I/O is the
        # bottleneck.
        values = part.values(stored)
        q = reference.quantize(values, self._rounding)
        if q.scales.max() == E8M0_NAN:
            raise CheckpointError(f"{part.matrix.weight} holds NaN or Inf")
        if part.matrix.quantized:
            self._measure(
                output, values, lambda at: dequantize_rows(Rows(q.data[at], q.scales[at]))
            )
        return Rows(q.data, q.scales)

    def _measure(self, output: Output, before: Tensor, after: Callable[[slice], Tensor]) -> None:
        """`after` gives some rows' new values. Only all rows can show that nothing changed."""
        rows = slice(None, None, _SAMPLED_ROWS)
        if torch.equal(new := after(rows), before[rows]):
            rows = slice(None)
            if torch.equal(new := after(rows), before):
                return
        norms = (torch.linalg.vector_norm(t.double()) for t in (new - before[rows], before[rows]))
        sums = [float(norm) ** 2 * len(before) / len(new) for norm in norms]
        with self._lock:
            total = self.squares[output.name]
            total[:] = map(sum, zip(total, sums, strict=True))
