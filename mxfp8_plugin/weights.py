"""The one way in for weights. Start-up, disk reloads and pushed tensors all end here."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from mxfp8_kernels import MXTensor, PackedTensor, quantize
from mxfp8_kernels.backends.selection import Plan
from mxfp8_kernels.formats import FLOAT_DTYPES
from mxfp8_kernels.quantization import lay_out
from mxfp8_plugin.checkpoint.encoded import Encoded

# Elements quantized at a time. This bounds the work space, whatever the size of the tensor.
_CHUNK = {"cpu": 1 << 19, "cuda": 1 << 24}
# From here on a value rounds up to 2^128, which no float32 holds.
_TOO_LARGE = 1.9375 * 2.0**127


def row_chunks(rows: int, k: int, device: torch.device) -> Iterator[slice]:
    step = max(1, _CHUNK[device.type] // k)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


class LiveWeight:
    """A layer's packed weight, written in place by rows. Experts' rows are numbered end to end.

    `storage` is asked each time, because the host may move a layer's tensors between devices.
    """

    def __init__(self, storage: Callable[[], PackedTensor]) -> None:
        self._storage = storage
        self._loaded: set[range] = set()

    def receive(self, name: str, rows: range, weight: Tensor) -> None:
        """Check all of a float or MXFP8 tensor, then write it. Threads may write different rows."""
        device = self._storage().data.device
        if isinstance(weight, Encoded):
            q = weight.checked(device)
            self._write(rows, lambda part: MXTensor(q.data[part], q.scales[part]))
            return
        if weight.dtype not in FLOAT_DTYPES:
            raise ValueError(
                f"{name} is {weight.dtype}; weights must be bfloat16, float16, float32, "
                "or MXFP8 with its scales"
            )
        weight = weight.detach().to(device)
        low, high = weight.aminmax()
        if not torch.maximum(-low, high).item() < _TOO_LARGE:
            raise ValueError(f"{name} holds NaN, Inf or a value too large for MXFP8")
        self._write(rows, lambda part: quantize(weight[part]))

    def fill_randomly(self) -> None:
        """For dummy loading: small values, as SGLang gives unquantized weights."""
        data = self._storage().data
        generator = torch.Generator(data.device).manual_seed(0)

        def random_rows(part: slice) -> MXTensor:
            values = torch.empty(
                (part.stop - part.start, data.shape[-1]), dtype=torch.bfloat16, device=data.device
            )
            return quantize(values.uniform_(-1e-3, 1e-3, generator=generator))

        self._write(range(data.shape[:-1].numel()), random_rows)

    def check_complete(self, layer_name: str) -> None:
        """Raise ValueError if a row was never written."""
        shape, reached = self._storage().shape, 0
        for rows in sorted(self._loaded, key=lambda rows: rows.start):
            if rows.start > reached:
                break
            reached = max(reached, rows.stop)
        if reached < shape[:-1].numel():
            expert, row = divmod(reached, shape[-2])
            place = f"local expert {expert}, row {row}" if len(shape) == 3 else f"row {row}"
            raise ValueError(
                f"{layer_name} got no weights, from {place}. Either the checkpoint lacks them, or "
                "this model or --load-format writes past the layer's weight loader"
            )

    def _write(self, rows: range, source: Callable[[slice], MXTensor]) -> None:
        """`source` gives a slice of the new rows, counted from the first of them."""
        live = self._storage()
        data, scales = (t.detach().flatten(0, live.data.ndim - 2) for t in (live.data, live.scales))
        for part in row_chunks(len(rows), data.shape[1], data.device):
            new = lay_out(source(part), Plan(live.compute, live.backend))
            place = slice(rows.start + part.start, rows.start + part.stop)
            data[place], scales[place] = new.data, new.scales
        self._loaded.add(rows)
