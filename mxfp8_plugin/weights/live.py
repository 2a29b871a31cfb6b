"""The one way in for weights. Start-up, disk reloads and pushed tensors all end here."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from mxfp8_kernels import MXTensor, PackedTensor, quantize
from mxfp8_kernels.core.layouts import Rows
from mxfp8_kernels.core.packed import (
    MXFP8,
    WeightFormat,
    dequantize_rows,
    layout_for,
    read_rows,
    write_rows,
)
from mxfp8_kernels.formats import BLOCK, E4M3, E4M3_MAX, FLOAT_DTYPES, decode_scales
from mxfp8_kernels.ops import folding
from mxfp8_kernels.ops.packing import encode_rows
from mxfp8_plugin.checkpoint.quantized_tensor import QuantizedTensor
from mxfp8_plugin.checkpoint.transfer import row_chunks, upload, upload_block_starts

# From here on a value rounds up to 2^128, which no float32 holds.
_TOO_LARGE = 1.9375 * 2.0**127

# Gives a slice of some new rows, counted from the first of them, with their block scales.
_Source = Callable[[slice], Rows]


def largest_magnitude(tensor: Tensor) -> float:
    """NaN if there is one. Waits for the device."""
    if tensor.numel() == 0:
        return 0.0
    low, high = tensor.aminmax()
    return float(torch.maximum(-low, high))


def check_quantizable(name: str, weight: Tensor) -> float:
    """Raise ValueError unless this float or quantized tensor is fit to serve, without moving it.

    Returns a bound on the magnitude of its values.
    """
    if isinstance(weight, QuantizedTensor):
        scales = weight.checked(weight.device).scales
        largest = scales.max() if scales.numel() else scales.new_zeros(())
        return E4M3_MAX * float(decode_scales(largest) if scales.dtype == torch.uint8 else largest)
    if weight.dtype not in FLOAT_DTYPES:
        raise ValueError(
            f"{name} is {weight.dtype}; weights must be bfloat16, float16, float32, "
            "or MXFP8 with its scales"
        )
    if not (magnitude := largest_magnitude(weight)) < _TOO_LARGE:
        raise ValueError(f"{name} holds NaN, Inf or a value too large for MXFP8")
    return magnitude


def first_gap(ranges: Iterable[range]) -> int:
    """The first number from 0 up that none of the ranges holds."""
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
    """A layer's packed weight, written in place by rows. Experts' rows are numbered end to end.

    `storage` is asked each time, because the host may move a layer's tensors between devices.

    A weight that is to be folded keeps its block scales until all its rows have first arrived. If
    folding would damage any of its matrices, `unfold` is then called with the reason, and must give
    `storage` a plan that keeps block scales. Later on, such a matrix is refused.
    """

    def __init__(
        self,
        storage: Callable[[], PackedTensor],
        weight_format: WeightFormat,
        unfold: Callable[[str], None],
    ) -> None:
        self.storage, self.weight_format, self._unfold = storage, weight_format, unfold
        self._loaded: dict[range, str] = {}  # each tensor's rows, and its name
        self._awaits_folding = storage().compute == "folded"
        self._block_scales: Tensor | None = None
        self._rows_seen = 0
        self._lock = threading.Lock()

    def check(self, name: str, weight: Tensor) -> None:
        """Raise what `receive` would, as a rule without moving the tensor."""
        self._check_format(name, weight)
        is_folded = self.storage().compute == "folded"
        safe = self._safe_magnitude(weight) if is_folded else 0.0  # the device works meanwhile
        if not check_quantizable(name, weight) <= float(safe) and is_folded:
            self._check_folding(name, len(weight), self._source(name, weight, checked=True))

    def receive(self, name: str, rows: range, weight: Tensor, checked: bool = False) -> None:
        """Check all of a tensor, unless it has passed `check`, then write it.

        Threads may write different rows.
        """
        source = self._source(name, weight, checked)
        if self._awaits_folding:
            self._write_unfolded(name, rows, source)
            return
        if self.storage().compute == "folded" and not checked:
            self._check_folding(name, len(rows), source)
        self._write(name, rows, source)

    def holds(self, name: str, rows: range, weight: Tensor) -> bool:
        """Whether `receive` would change no value."""
        source = self._source(name, weight)
        return all(
            torch.equal(self._values(place), dequantize_rows(self._encoded(source(part))))
            for part, place in self._chunks(rows)
        )

    def export(self) -> MXTensor:
        """The values as plain MXFP8 on the host, from which `receive` makes the same again."""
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
        """For dummy loading: small values, as SGLang gives the other parameters."""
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
        """Where the first row is that was never written, if there is one."""
        shape, reached = self.storage().shape, first_gap(self._loaded)
        if reached >= shape[:-1].numel():
            return None
        expert, row = divmod(reached, shape[-2])
        return f"local expert {expert}, row {row}" if len(shape) == 3 else f"row {row}"

    def _check_format(self, name: str, weight: Tensor) -> None:
        """Only MXFP8 can be made here from floats, and nothing from another format."""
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
        return scales[:, :: self.weight_format.group // BLOCK].to(self.weight_format.scales)

    def _safe_magnitude(self, weight: Tensor) -> Tensor | float:
        """Measuring the loss itself would mean sending a checkpoint to the device twice."""
        device = self.storage().data.device
        values = weight.elements if isinstance(weight, QuantizedTensor) else weight
        is_readable = values.is_cpu and values.dtype in (E4M3, *FLOAT_DTYPES)
        if not is_readable or values.shape[-1] % BLOCK:
            return 0.0
        sample = upload_block_starts(values, device).float()
        norms = torch.linalg.vector_norm(sample, dim=-1)
        if isinstance(weight, QuantizedTensor):
            norms *= decode_scales(upload(weight.scales, device))
        return folding.safe_magnitude(norms)

    def _source(self, name: str, weight: Tensor, checked: bool = False) -> _Source:
        self._check_format(name, weight)
        device = self.storage().data.device
        if checked and weight.is_cpu and device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()  # or staged copies could pile up
        if not isinstance(weight, QuantizedTensor):
            floats = upload(weight.detach(), device)
            if not checked:
                check_quantizable(name, floats)
            return lambda part: _quantized(floats[part])
        data, scales = weight.rows(device) if checked else weight.checked(device)
        if self.weight_format == MXFP8:
            return lambda part: Rows(data[part], scales[part])
        return lambda part: Rows(data[part], self._kept_scales(scales[part]))

    def _encoded(self, rows: Rows) -> Rows:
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
            self._rows_seen += len(rows)  # spares most calls the search for a gap
            if self._rows_seen >= len(data) and first_gap(self._loaded) == len(data):
                self._fold_or_not(Rows(data, scales))

    def _fold_or_not(self, stored: Rows) -> None:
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
        """Each counted from the first of these rows, and from the weight's."""
        live = self.storage()
        together = layout_for(live).row_multiple
        for part in row_chunks(len(rows), live.shape[-1], live.data.device, together):
            yield part, slice(rows.start + part.start, rows.start + part.stop)

    def _values(self, place: slice) -> Tensor:
        return dequantize_rows(read_rows(self.storage(), place))

    def _write(self, name: str, rows: range, source: _Source) -> None:
        for part, place in self._chunks(rows):
            with _naming(name):
                write_rows(self.storage(), place.start, self._encoded(source(part)))
        self._loaded[rows] = name


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
