"""The one way in for weights. Start-up, disk reloads and pushed tensors all end here."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor

from mxfp8_kernels import MXTensor, PackedTensor, quantize
from mxfp8_kernels.backends.selection import Plan
from mxfp8_kernels.formats import E4M3, FLOAT_DTYPES
from mxfp8_kernels.quantization import check_finite, lay_out

# Elements quantized at a time. This bounds the work space, whatever the size of the tensor.
_CHUNK = {"cpu": 1 << 19, "cuda": 1 << 24}
# From here on a value rounds up to 2^128, which no float32 holds.
_TOO_LARGE = 1.9375 * 2.0**127


class LiveWeight:
    """A layer's packed weight, written in place by rows. Experts' rows are numbered end to end.

    `storage` is asked each time, because the host may move a layer's tensors between devices.
    Each tensor is checked before any of it is written.
    """

    def __init__(self, storage: Callable[[], PackedTensor]) -> None:
        self._storage = storage
        self._loaded: set[range] = set()
        # An FP8 weight or a scale whose partner has not come yet, with its name.
        self._waiting: dict[range, tuple[str, Tensor]] = {}
        self._lock = threading.Lock()  # some models load from several threads

    def receive_weight(self, name: str, rows: range, weight: Tensor) -> None:
        """Floats are quantized at once. FP8 waits for its scales."""
        if weight.dtype == E4M3:
            self._pair(name, rows, weight)
            return
        if weight.dtype not in FLOAT_DTYPES:
            raise ValueError(
                f"{name} is {weight.dtype}; weights must be bfloat16, float16, float32, "
                "or float8_e4m3fn with scales"
            )
        weight = weight.detach().to(self._storage().data.device)
        low, high = weight.aminmax()
        if not torch.maximum(-low, high).item() < _TOO_LARGE:
            raise ValueError(f"{name} holds NaN, Inf or a value too large for MXFP8")
        self._write(rows, lambda part: quantize(weight[part]))

    def receive_scales(self, name: str, rows: range, scales: Tensor) -> None:
        """`scales` are E8M0 bytes."""
        self._pair(name, rows, scales)

    def fill_randomly(self, seed: int = 0) -> None:
        """For dummy loading: small values, as SGLang gives unquantized weights."""
        data = self._storage().data
        generator = torch.Generator(data.device).manual_seed(seed)

        def random_rows(part: slice) -> MXTensor:
            values = torch.empty(
                (part.stop - part.start, data.shape[-1]), dtype=torch.bfloat16, device=data.device
            )
            return quantize(values.uniform_(-1e-3, 1e-3, generator=generator))

        self._write(self._all_rows(), random_rows)

    def discard_waiting(self) -> None:
        self._waiting.clear()

    def check_complete(self, layer_name: str) -> None:
        """Raise ValueError if a tensor still waits for its partner, or a row was never written."""
        if self._waiting:
            name, tensor = next(iter(self._waiting.values()))
            self.discard_waiting()
            missing = "scales" if tensor.dtype == E4M3 else "FP8 weight"
            raise ValueError(f"{name} came without its {missing}")
        reached = 0
        for rows in sorted(self._loaded, key=lambda rows: rows.start):
            if rows.start > reached:
                break
            reached = max(reached, rows.stop)
        if reached < len(self._all_rows()):
            expert, row = divmod(reached, self._storage().shape[-2])
            place = (
                f"local expert {expert}, row {row}"
                if self._storage().data.ndim == 3
                else f"row {row}"
            )
            raise ValueError(
                f"{layer_name} got no weights, from {place}. Either the checkpoint lacks them, or "
                "this model or --load-format writes past the layer's weight loader"
            )

    def _all_rows(self) -> range:
        return range(self._storage().shape[:-1].numel())

    def _pair(self, name: str, rows: range, half: Tensor) -> None:
        device = self._storage().data.device
        with self._lock:
            _, other = self._waiting.pop(rows, (name, half))
            if other.dtype == half.dtype:
                self._waiting[rows] = name, half.to(device, copy=True)  # senders reuse buffers
                return
        data, scales = (half, other) if half.dtype == E4M3 else (other, half)
        try:
            q = MXTensor(data.to(device), scales.to(device))
            check_finite(q)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        self._write(rows, lambda part: MXTensor(q.data[part], q.scales[part]))

    def _write(self, rows: range, source: Callable[[slice], MXTensor]) -> None:
        """`source` gives a slice of the new rows, counted from the first of them."""
        live = self._storage()
        row_dims = live.data.ndim - 2
        data, scales = (
            live.data.detach().flatten(0, row_dims),
            live.scales.detach().flatten(0, row_dims),
        )
        step = max(1, _CHUNK[data.device.type] // data.shape[1])
        for start in range(0, len(rows), step):
            stop = min(start + step, len(rows))
            new = lay_out(source(slice(start, stop)), Plan(live.compute, live.backend))
            data[rows.start + start : rows.start + stop] = new.data
            scales[rows.start + start : rows.start + stop] = new.scales
        with self._lock:
            self._loaded.add(rows)
            self._waiting.pop(rows, None)
