"""Checks, quantizes and packs incoming weights. Start-up and every kind of update end here.

"Folding" turns a weight's block scales into one scale per row, for the `folded` compute mode. It
loses precision in blocks that are far smaller than the rest of their row.
"""

import math
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from mxfp8_kernels import MXTensor, PackedTensor, quantize
from mxfp8_kernels.host import (
    BLOCK,
    E4M3,
    E4M3_MAX,
    FLOAT_DTYPES,
    MXFP8,
    Rows,
    WeightFormat,
    as_factors,
    dequantize_rows,
    encode_rows,
    folding,
    layout_for,
    read_rows,
    write_rows,
)
from mxfp8_plugin.checkpoint.quantized_tensor import QuantizedTensor, as_served
from mxfp8_plugin.checkpoint.transfer import row_chunks, upload, upload_block_starts

# A value this large rounds up to 2^128 in MXFP8, which overflows float32.
_TOO_LARGE = 1.9375 * 2.0**127

# Takes a range of an incoming tensor's rows, and returns them quantized, with block scales.
_Source = Callable[[slice], Rows]


def largest_magnitude(tensor: Tensor) -> float:
    """The largest absolute value, or NaN if there is a NaN. Synchronizes with the device."""
    if tensor.numel() == 0:
        return 0.0
    low, high = tensor.aminmax()
    return float(torch.maximum(-low, high))


def check_quantizable(name: str, weight: Tensor) -> float:
    """Raise ValueError unless this float or quantized tensor can be served as MXFP8.

    The check runs on the tensor's own device. Returns an upper bound on its absolute values.
    """
    if isinstance(weight, QuantizedTensor):
        scales = weight.checked(weight.device).scales
        largest = scales.max() if scales.numel() else scales.new_zeros(())
        return E4M3_MAX * float(as_factors(largest))
    if weight.dtype not in FLOAT_DTYPES:
        raise ValueError(
            f"{name} is {weight.dtype}; weights must be bfloat16, float16, float32, "
            "or MXFP8 or block FP8 with its scales"
        )
    if not (magnitude := largest_magnitude(weight)) < _TOO_LARGE:
        raise ValueError(f"{name} holds NaN, Inf or a value too large for MXFP8")
    return magnitude


def first_gap(ranges: Iterable[range]) -> int:
    """The smallest non-negative integer that is in none of the ranges."""
    reached = 0
    for rows in sorted(ranges, key=lambda rows: rows.start):
        if rows.start > reached:
            break
        reached = max(reached, rows.stop)
    return reached


def _quantized(floats: Tensor) -> Rows:
    q = quantize(floats)
    return Rows(q.data, q.scales)


class LiveWeight:
    """A layer's packed weight, which is written in place, a range of rows at a time.

    The rows of all experts are numbered consecutively. `storage` is called on every use, because
    SGLang may move a layer's tensors between devices.

    In `folded` mode, the first load keeps the block scales until all rows have arrived, and then
    measures the folding loss. If any matrix exceeds the bound, `unfold` is called with the reason,
    and must make `storage` return a weight that keeps block scales. After the first load the mode
    is fixed, and a matrix that exceeds the bound is refused.
    """

    def __init__(
        self,
        storage: Callable[[], PackedTensor],
        weight_format: WeightFormat,
        unfold: Callable[[str], None],
    ) -> None:
        self.storage, self.weight_format, self._unfold = storage, weight_format, unfold
        self._loaded: dict[range, str] = {}  # the name of the tensor that filled each range
        self._awaits_folding = storage().compute == "folded"
        self._block_scales: Tensor | None = None
        self._rows_seen = 0
        self._lock = threading.Lock()

    def check(self, name: str, weight: Tensor) -> None:
        """Raise any error that `receive` would, usually without uploading the whole tensor."""
        self._check_format(name, weight)
        is_folded = self.storage().compute == "folded"
        safe = self._safe_magnitude(weight) if is_folded else 0.0  # runs asynchronously
        if not check_quantizable(name, weight) <= float(safe) and is_folded:
            self._check_folding(name, len(weight), self._source(name, weight, checked=True))

    def receive(self, name: str, rows: range, weight: Tensor, checked: bool = False) -> None:
        """Validate a tensor and write it to `rows`. Set `checked` if it has passed `check`.

        Several threads may call this at once for different rows.
        """
        source = self._source(name, weight, checked)
        if self._awaits_folding:
            self._write_unfolded(name, rows, source)
            return
        if self.storage().compute == "folded" and not checked:
            self._check_folding(name, len(rows), source)
        self._write(name, rows, source)

    def holds(self, name: str, rows: range, weight: Tensor) -> bool:
        """Whether `rows` already hold the values that `receive` would write."""
        source = self._source(name, weight)
        return all(
            torch.equal(self._values(place), dequantize_rows(self._as_stored(source(part))))
            for part, place in self._chunks(rows)
        )

    def export(self) -> MXTensor:
        """The weight as plain MXFP8 in host memory, from which `receive` restores it exactly."""
        if self.weight_format != MXFP8:
            raise ValueError(f"{self.weight_format} experts cannot be saved as sharded state")
        *leading, k = self.storage().shape
        data = torch.empty((*leading, k), dtype=E4M3, device="cpu")
        scales = torch.empty((*leading, k // BLOCK), dtype=torch.uint8, device="cpu")
        for part, _ in self._chunks(range(math.prod(leading))):
            q = quantize(self._values(part))
            data.flatten(0, -2)[part], scales.flatten(0, -2)[part] = q.data, q.scales
        return MXTensor(data, scales)

    def fill_randomly(self) -> None:
        """Fill the weight with small random values, as SGLang's dummy loader does for others."""
        live = self.storage()
        data, k = live.data, live.shape[-1]
        generator = torch.Generator(data.device).manual_seed(0)

        def random_rows(part: slice) -> Rows:
            count = part.stop - part.start
            if self.weight_format == MXFP8:
                values = torch.empty((count, k), dtype=torch.bfloat16, device=data.device)
                return _quantized(values.uniform_(-1e-3, 1e-3, generator=generator))
            codes = torch.empty((count, k // 2), dtype=torch.uint8, device=data.device)
            scales = codes.new_empty(
                (count, live.scales.shape[-1]), dtype=self.weight_format.scales
            )
            scales.fill_(127 - 13 if scales.dtype == torch.uint8 else 2.0**-13)
            return Rows(codes.random_(generator=generator).view(data.dtype), scales)

        self._awaits_folding = False
        self._write("a dummy weight", range(data.shape[:-1].numel()), random_rows)

    def first_unwritten(self) -> str | None:
        """A description of the first row that was never written, or None if all were."""
        shape, reached = self.storage().shape, first_gap(self._loaded)
        if reached >= shape[:-1].numel():
            return None
        expert, row = divmod(reached, shape[-2])
        return f"local expert {expert}, row {row}" if len(shape) == 3 else f"row {row}"

    def _check_format(self, name: str, weight: Tensor) -> None:
        """Refuse a tensor that is not in the layer's format, except floats for an MXFP8 layer."""
        weight_format = self.weight_format
        if not isinstance(weight, QuantizedTensor):
            if weight_format != MXFP8:
                raise ValueError(
                    f"{name} is {weight.dtype}, but is served as {weight_format}: send that"
                )
        elif weight.weight_format.items != weight_format.items:
            raise ValueError(f"{name} is {weight.weight_format}, but is served as {weight_format}")
        elif weight_format.scales != torch.uint8:
            kept = self._kept_scales(weight.scales).repeat_interleave(
                weight_format.group // BLOCK, -1
            )
            if not torch.equal(kept.float().nan_to_num(), weight.scales.float().nan_to_num()):
                raise ValueError(
                    f"{name} has finer scales than its layer, whose are {weight_format.scales} "
                    f"for each {weight_format.group} columns"
                )

    def _kept_scales(self, scales: Tensor) -> Tensor:
        """Reduce per-block scales to the layer's group size and scale dtype."""
        return scales[:, :: self.weight_format.group // BLOCK].to(self.weight_format.scales)

    def _safe_magnitude(self, weight: Tensor) -> Tensor | float:
        """A magnitude up to which this weight is sure to fold within the bound. 0 if unknown.

        It comes from a sample of each block, because measuring the loss exactly would upload the
        whole checkpoint a second time.
        """
        device = self.storage().data.device
        values = weight.elements if isinstance(weight, QuantizedTensor) else weight
        is_readable = values.is_cpu and values.dtype in (E4M3, *FLOAT_DTYPES)
        if not is_readable or values.shape[-1] % BLOCK:
            return 0.0
        sample = upload_block_starts(values, device).float()
        norms = torch.linalg.vector_norm(sample, dim=-1)
        if isinstance(weight, QuantizedTensor):
            norms *= as_factors(upload(weight.scales, device))
        return folding.safe_magnitude(norms)

    def _source(self, name: str, weight: Tensor, checked: bool = False) -> _Source:
        self._check_format(name, weight)
        device = self.storage().data.device
        if checked and weight.is_cpu and device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()  # bounds the pinned memory in flight
        if not isinstance(weight, QuantizedTensor):
            floats = upload(weight.detach(), device)
            if not checked:
                check_quantizable(name, floats)
            return lambda part: _quantized(floats[part])
        data, scales = weight.rows(device) if checked else weight.checked(device)
        if self.weight_format == MXFP8:
            return lambda part: as_served(Rows(data[part], scales[part]))
        return lambda part: Rows(data[part], self._kept_scales(scales[part]))

    def _as_stored(self, rows: Rows) -> Rows:
        """Convert rows with block scales to what the layer stores, folding them if it is folded."""
        return encode_rows(MXTensor(*rows), self.storage()) if self.weight_format == MXFP8 else rows

    def _folding_errors(self, count: int, source: _Source) -> Tensor:
        layout, parts = layout_for(self.storage()), self._chunks(range(count))
        return torch.cat([folding.row_errors(MXTensor(*source(part)), layout) for part, _ in parts])

    def _check_folding(self, name: str, count: int, source: _Source) -> None:
        if (loss := folding.loss(self._folding_errors(count, source))) > folding.MAX_LOSS:
            raise ValueError(
                f"{name} is served folded, but {folding.describe(loss)}. A server that starts from "
                "these weights, or with MXFP8_COMPUTE=exact or weight-only, takes it"
            )

    def _write_unfolded(self, name: str, rows: range, source: _Source) -> None:
        """Write rows during the first load, and fold the weight once all rows have arrived."""
        live = self.storage()
        data = live.data.detach().flatten(0, -2)
        with _naming(name):
            layout_for(live).check_place(live.data, slice(rows.start, rows.stop))
        with self._lock:
            if self._block_scales is None:
                shape = len(data), data.shape[1] // BLOCK
                self._block_scales = data.new_empty(shape, dtype=torch.uint8)
            scales = self._block_scales
        for part, place in self._chunks(rows):
            data[place], scales[place] = source(part)
        with self._lock:
            self._loaded[rows] = name
            self._rows_seen += len(rows)  # lets most calls skip `first_gap`
            if self._rows_seen >= len(data) and first_gap(self._loaded) == len(data):
                self._finish_first_load(Rows(data, scales))

    def _finish_first_load(self, stored: Rows) -> None:
        def source(part: slice) -> Rows:
            return Rows(stored.data[part], stored.scales[part])

        self._awaits_folding, self._block_scales = False, None
        errors = self._folding_errors(len(stored.data), source).cpu()
        loss, name = max(
            (folding.loss(errors[rows.start : rows.stop]), name)
            for rows, name in self._loaded.items()
        )
        if loss > folding.MAX_LOSS:
            self._unfold(f"{name}: {folding.describe(loss)}")
        self._write(name, range(len(stored.data)), source)

    def _chunks(self, rows: range) -> Iterator[tuple[slice, slice]]:
        """Split `rows` into chunks, each as a slice of the incoming tensor and of the weight."""
        live = self.storage()
        together = layout_for(live).row_multiple
        for part in row_chunks(len(rows), live.shape[-1], live.data.device, together):
            yield part, slice(rows.start + part.start, rows.start + part.stop)

    def _values(self, place: slice) -> Tensor:
        return dequantize_rows(read_rows(self.storage(), place))

    def _write(self, name: str, rows: range, source: _Source) -> None:
        for part, place in self._chunks(rows):
            with _naming(name):
                write_rows(self.storage(), place.start, self._as_stored(source(part)))
        self._loaded[rows] = name


@contextmanager
def _naming(name: str) -> Iterator[None]:
    """Prefix any ValueError's message with the tensor's name."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
