"""The one way in for weights. Start-up, disk reloads and pushed tensors all end here."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from mxfp8_kernels import MXTensor, PackedTensor, quantize
from mxfp8_kernels.backends.selection import Plan
from mxfp8_kernels.formats import BLOCK, E4M3, FLOAT_DTYPES
from mxfp8_kernels.quantization import lay_out
from mxfp8_plugin.checkpoint.encoded import Encoded
from mxfp8_plugin.transfer import row_chunks, upload

# From here on a value rounds up to 2^128, which no float32 holds.
_TOO_LARGE = 1.9375 * 2.0**127

# Gives a slice of some new rows, counted from the first of them.
_Source = Callable[[slice], MXTensor]


def largest_magnitude(tensor: Tensor) -> float:
    """NaN if there is one. Waits for the device."""
    if tensor.numel() == 0:
        return 0.0
    low, high = tensor.aminmax()
    return float(torch.maximum(-low, high))


def check_quantizable(name: str, weight: Tensor) -> None:
    """Raise ValueError unless this float or MXFP8 tensor is fit to serve, without moving it."""
    if isinstance(weight, Encoded):
        weight.checked(weight.device)
    elif weight.dtype not in FLOAT_DTYPES:
        raise ValueError(
            f"{name} is {weight.dtype}; weights must be bfloat16, float16, float32, "
            "or MXFP8 with its scales"
        )
    elif not largest_magnitude(weight) < _TOO_LARGE:
        raise ValueError(f"{name} holds NaN, Inf or a value too large for MXFP8")


def first_gap(ranges: Iterable[range]) -> int:
    """The first number from 0 up that none of the ranges holds."""
    reached = 0
    for rows in sorted(ranges, key=lambda rows: rows.start):
        if rows.start > reached:
            break
        reached = max(reached, rows.stop)
    return reached


def _values(live: PackedTensor) -> Tensor:
    """Offloading may leave the scales on another device than the elements."""
    return replace(live, scales=live.scales.to(live.data.device)).dequantize()


class LiveWeight:
    """A layer's packed weight, written in place by rows. Experts' rows are numbered end to end.

    `storage` is asked each time, because the host may move a layer's tensors between devices.
    """

    def __init__(self, storage: Callable[[], PackedTensor]) -> None:
        self.storage = storage
        self._loaded: set[range] = set()

    def receive(self, name: str, rows: range, weight: Tensor) -> None:
        """Check all of a float or MXFP8 tensor, then write it. Threads may write different rows."""
        self._write(rows, self._checked(name, weight))

    def holds(self, name: str, rows: range, weight: Tensor) -> bool:
        """Whether `receive` would change no value."""
        pairs = self._live_and_new(rows, self._checked(name, weight))
        return all(torch.equal(_values(live), new.dequantize()) for live, new in pairs)

    def export(self) -> MXTensor:
        """The values as plain MXFP8 on the host, from which `receive` makes the same again."""
        *leading, k = self.storage().shape
        data = torch.empty((*leading, k), dtype=E4M3, device="cpu")
        scales = torch.empty((*leading, k // BLOCK), dtype=torch.uint8, device="cpu")
        for part, live in self._chunks(range(math.prod(leading))):
            q = quantize(_values(live))
            data.flatten(0, -2)[part], scales.flatten(0, -2)[part] = q.data, q.scales
        return MXTensor(data, scales)

    def fill_randomly(self) -> None:
        """For dummy loading: small values, as SGLang gives unquantized weights."""
        data = self.storage().data
        generator = torch.Generator(data.device).manual_seed(0)

        def random_rows(part: slice) -> MXTensor:
            values = torch.empty(
                (part.stop - part.start, data.shape[-1]), dtype=torch.bfloat16, device=data.device
            )
            return quantize(values.uniform_(-1e-3, 1e-3, generator=generator))

        self._write(range(data.shape[:-1].numel()), random_rows)

    def check_complete(self, layer_name: str) -> None:
        """Raise ValueError if a row was never written."""
        shape, reached = self.storage().shape, first_gap(self._loaded)
        if reached < shape[:-1].numel():
            expert, row = divmod(reached, shape[-2])
            place = f"local expert {expert}, row {row}" if len(shape) == 3 else f"row {row}"
            raise ValueError(
                f"{layer_name} got no weights, from {place}. Either the checkpoint lacks them, or "
                "this model or --load-format writes past the layer's weight loader"
            )

    def _checked(self, name: str, weight: Tensor) -> _Source:
        device = self.storage().data.device
        if isinstance(weight, Encoded):
            q = weight.checked(device)
            return lambda part: MXTensor(q.data[part], q.scales[part])
        floats = upload(weight.detach(), device)
        check_quantizable(name, floats)
        return lambda part: quantize(floats[part])

    def _chunks(self, rows: range) -> Iterator[tuple[slice, PackedTensor]]:
        """Views of these rows, and which of them each is."""
        live = self.storage()
        data, scales = (t.detach().flatten(0, live.data.ndim - 2) for t in (live.data, live.scales))
        for part in row_chunks(len(rows), data.shape[1], data.device):
            place = slice(rows.start + part.start, rows.start + part.stop)
            yield part, PackedTensor(data[place], scales[place], live.compute, live.backend)

    def _live_and_new(
        self, rows: range, source: _Source
    ) -> Iterator[tuple[PackedTensor, PackedTensor]]:
        for part, live in self._chunks(rows):
            yield live, lay_out(source(part), Plan(live.compute, live.backend))

    def _write(self, rows: range, source: _Source) -> None:
        for live, new in self._live_and_new(rows, source):
            live.data.copy_(new.data)
            live.scales.copy_(new.scales)
        self._loaded.add(rows)
