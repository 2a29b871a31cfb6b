"""Turns named tensors of any dialect into those of the unquantized model."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from torch import Tensor

from mxfp8_plugin.checkpoint.encoded import encode
from mxfp8_plugin.checkpoint.files import CheckpointError
from mxfp8_plugin.checkpoint.storage import is_redundant, quantized_name, scale_owner
from mxfp8_plugin.layer_names import expert_slices

# SGLang marks the tensors whose memory its streaming reader is about to reuse.
_REUSED_BUFFER = "_sglang_runai_streamer_tensor"


class _Half(NamedTuple):
    label: str
    tensor: Tensor
    owned: bool = False

    def kept(self) -> "_Half":
        """On the host: a sender may send all of its weights before any scales."""
        return self if self.owned else _Half(self.label, self.tensor.to("cpu", copy=True), True)


def held(tensors: Iterable[tuple[str, Tensor]]) -> list[tuple[str, Tensor]]:
    """All of them at once, even from a reader that reuses its memory."""
    return [(name, t.clone() if getattr(t, _REUSED_BUFFER, False) else t) for name, t in tensors]


def split_stack(name: str, tensor: Tensor) -> list[tuple[str, Tensor]]:
    """A stack of experts as one weight per expert and projection. Anything else as it is."""
    slices = expert_slices(name, tensor.shape)
    if slices is None:
        return [(name, tensor)]
    return [(part.name, tensor[part.expert, part.rows]) for part in slices]


def role_of(name: str, tensor: Tensor) -> tuple[str, int | None]:
    """The weight's plain name, and whether this is its FP8 half (0), its scales (1) or neither."""
    if plain := scale_owner(name, tensor.dtype):
        return plain, 1
    try:
        plain = quantized_name(name, tensor.dtype, tensor.shape)
    except ValueError as error:
        raise CheckpointError(f"{name} {error}") from None
    return (name, None) if plain is None else (plain, 0)


class WeightStream:
    """A weight and its scales may come in either order, in separate calls. The first one waits."""

    def __init__(self) -> None:
        # For errors: the labels of a weight and of its scales, by the weight's name.
        self.labels: dict[str, tuple[str, str]] = {}
        self._weights: dict[str, _Half] = {}
        self._scales: dict[str, _Half] = {}

    def translate(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        try:
            for name, tensor in tensors:
                yield from self._take(name, tensor)
        except BaseException:
            self.discard_waiting()
            raise
        for waiting in (self._weights, self._scales):  # senders reuse their buffers
            waiting.update({name: half.kept() for name, half in waiting.items()})

    def translate_all(self, tensors: list[tuple[str, Tensor]]) -> list[tuple[str, Tensor]]:
        """Here a half that is sent again replaces the one that waits, before anything pairs."""
        for plain, which in (role_of(*item) for item in tensors):
            (self._scales if which == 1 else self._weights).pop(plain, None)
        return list(self.translate(tensors))

    def waiting_weights(self) -> list[tuple[str, Tensor]]:
        """Those that lack their scales, by plain name."""
        return [(name, half.tensor) for name, half in self._weights.items()]

    def fork(self) -> "WeightStream":
        """A copy to try a call on, which a refusal can throw away."""
        other = WeightStream()
        other._weights, other._scales = dict(self._weights), dict(self._scales)
        return other

    def forget(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """After a refusal, drop what waited for these, or it would pair with a later version."""
        for item in tensors:
            with suppress(CheckpointError):
                for waiting in (self._weights, self._scales):
                    waiting.pop(role_of(*item)[0], None)

    def discard_waiting(self) -> None:
        self._weights.clear()
        self._scales.clear()

    def finish(self) -> None:
        """End a load. Raises CheckpointError if a tensor still waits."""
        faults = [f"{half.label} came without its scales" for half in self._weights.values()]
        faults += [f"{half.label} came without an FP8 weight" for half in self._scales.values()]
        self.discard_waiting()
        self.labels = {}
        if faults:
            raise CheckpointError(faults[0])

    def _take(self, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        if is_redundant(name):
            return
        plain, which = role_of(name, tensor)
        if which is None:
            self._weights.pop(name, None)  # newer floats replace FP8 that waits
            yield name, tensor
            return
        waiting = (self._weights, self._scales)[which]
        half = _Half(self.labels.get(plain, (name, name))[which], tensor)
        waiting[plain] = half.kept() if getattr(tensor, _REUSED_BUFFER, False) else half
        if plain in self._weights and plain in self._scales:
            weight, scales = self._weights.pop(plain), self._scales.pop(plain)
            encoded = encode(weight.tensor, weight.label, scales.tensor, scales.label)
            # Nearly every MoE model loads experts one by one, and only some load stacks too.
            if plain.endswith("put_linear.weight"):  # Granite's own stacks
                yield plain, encoded
            else:
                yield from split_stack(plain, encoded)
