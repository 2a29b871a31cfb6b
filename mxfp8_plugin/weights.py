"""The one way in for weights. Start-up, disk reloads and pushed tensors all end here."""

import math
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from mxfp8_kernels import MXTensor, PackedTensor, quantize
from mxfp8_kernels.formats import (
    BLOCK,
    E4M3,
    FLOAT_DTYPES,
    MXFP8,
    Packing,
    decode_rows,
    layout_for,
    read_rows,
    write_rows,
)
from mxfp8_kernels.layouts import Rows
from mxfp8_kernels.quantization import encode_rows
from mxfp8_plugin.checkpoint.encoded import Encoded
from mxfp8_plugin.transfer import row_chunks, upload

# From here on a value rounds up to 2^128, which no float32 holds.
_TOO_LARGE = 1.9375 * 2.0**127

# Gives a slice of some new rows, counted from the first of them, as `write_rows` takes it.
_Source = Callable[[slice], Rows]


def largest_magnitude(tensor: Tensor) -> float:
    """NaN if there is one. Waits for the device."""
    if tensor.numel() == 0:
        return 0.0
    low, high = tensor.aminmax()
    return float(torch.maximum(-low, high))


def check_quantizable(name: str, weight: Tensor) -> None:
    """Raise ValueError unless this float or quantized tensor is fit to serve, without moving it."""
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


class LiveWeight:
    """A layer's packed weight, written in place by rows. Experts' rows are numbered end to end.

    `storage` is asked each time, because the host may move a layer's tensors between devices.
    """

    def __init__(self, storage: Callable[[], PackedTensor], packing: Packing = MXFP8) -> None:
        self.storage, self.packing = storage, packing
        self._loaded: set[range] = set()

    def check(self, name: str, weight: Tensor) -> None:
        """Raise what `receive` would, without moving the tensor."""
        self._check_format(name, weight)
        check_quantizable(name, weight)

    def receive(self, name: str, rows: range, weight: Tensor) -> None:
        """Check all of a tensor, then write it. Threads may write different rows."""
        self._write(name, rows, self._checked(name, weight))

    def holds(self, name: str, rows: range, weight: Tensor) -> bool:
        """Whether `receive` would change no value."""
        source = self._checked(name, weight)
        return all(
            torch.equal(self._values(place), decode_rows(source(part)))
            for part, place in self._chunks(rows)
        )

    def export(self) -> MXTensor:
        """The values as plain MXFP8 on the host, from which `receive` makes the same again."""
        if self.packing != MXFP8:
            raise ValueError(f"{self.packing} experts cannot be saved as sharded state")
        *leading, k = self.storage().shape
        data = torch.empty((*leading, k), dtype=E4M3, device="cpu")
        scales = torch.empty((*leading, k // BLOCK), dtype=torch.uint8, device="cpu")
        for part, _ in self._chunks(range(math.prod(leading))):
            q = quantize(self._values(part))
            data.flatten(0, -2)[part], scales.flatten(0, -2)[part] = q.data, q.scales
        return MXTensor(data, scales)

    def fill_randomly(self) -> None:
        """For dummy loading, which is always MXFP8: small values, as SGLang gives the others."""
        live = self.storage()
        data = live.data
        generator = torch.Generator(data.device).manual_seed(0)

        def random_rows(part: slice) -> Rows:
            values = torch.empty(
                (part.stop - part.start, data.shape[-1]), dtype=torch.bfloat16, device=data.device
            )
            return encode_rows(quantize(values.uniform_(-1e-3, 1e-3, generator=generator)), live)

        self._write("a dummy weight", range(data.shape[:-1].numel()), random_rows)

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

    def _check_format(self, name: str, weight: Tensor) -> None:
        """Only MXFP8 can be made here from floats, and nothing from another format."""
        packing = self.packing
        if not isinstance(weight, Encoded):
            if packing != MXFP8:
                raise ValueError(f"{name} is {weight.dtype}, but is served as {packing}: send that")
        elif weight.packing.items != packing.items:
            raise ValueError(f"{name} is {weight.packing}, but is served as {packing}")
        elif packing.scales != torch.uint8:
            kept = self._kept_scales(weight.scales).repeat_interleave(packing.group // BLOCK, -1)
            if not torch.equal(kept.float().nan_to_num(), weight.scales.float().nan_to_num()):
                raise ValueError(
                    f"{name} has finer scales than its layer, whose are {packing.scales} "
                    f"for each {packing.group} columns"
                )

    def _kept_scales(self, scales: Tensor) -> Tensor:
        return scales[:, :: self.packing.group // BLOCK].to(self.packing.scales)

    def _checked(self, name: str, weight: Tensor) -> _Source:
        self._check_format(name, weight)
        live = self.storage()
        if not isinstance(weight, Encoded):
            floats = upload(weight.detach(), live.data.device)
            check_quantizable(name, floats)
            return lambda part: encode_rows(quantize(floats[part]), live)
        data, scales = weight.checked(live.data.device)
        if self.packing == MXFP8:
            return lambda part: encode_rows(MXTensor(data[part], scales[part]), live)
        return lambda part: Rows(data[part], self._kept_scales(scales[part]))

    def _chunks(self, rows: range) -> Iterator[tuple[slice, slice]]:
        """Each counted from the first of these rows, and from the weight's."""
        live = self.storage()
        together = layout_for(live).row_multiple
        for part in row_chunks(len(rows), live.shape[-1], live.data.device, together):
            yield part, slice(rows.start + part.start, rows.start + part.stop)

    def _values(self, place: slice) -> Tensor:
        return decode_rows(read_rows(self.storage(), place))

    def _write(self, name: str, rows: range, source: _Source) -> None:
        for part, place in self._chunks(rows):
            try:
                write_rows(self.storage(), place.start, source(part))
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        self._loaded.add(rows)
