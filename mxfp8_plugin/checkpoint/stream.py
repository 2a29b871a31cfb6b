"""Translates a stream of named tensors, in any dialect, into what a model's loader expects.

Some tensors cannot load alone: an FP8 weight and its scales (the two "halves" of a pair), the parts
of a layer that the model concatenates, and a square stack of experts, whose layout only another
stack's shape shows. These may arrive in any order and in separate calls, so `WeightStream` holds
each one until the rest have arrived.
"""

import copy
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from mxfp8_plugin.checkpoint.arrangement import Arrangement, Named, is_stack
from mxfp8_plugin.checkpoint.files import CheckpointError
from mxfp8_plugin.checkpoint.layer_names import stack_is_transposed
from mxfp8_plugin.checkpoint.model_facts import Stacks
from mxfp8_plugin.checkpoint.quantized_tensor import (
    QuantizedTensor,
    encode,
    is_block_fp8,
    moved,
    transposed_blocks,
)
from mxfp8_plugin.checkpoint.storage import is_redundant, quantized_name, scale_owner

# SGLang sets this attribute on tensors whose memory its streaming reader will reuse.
_REUSED_BUFFER = "_sglang_runai_streamer_tensor"
_HOST = torch.device("cpu")


class _Waiting(NamedTuple):
    label: str
    tensor: Tensor
    owned: bool = False

    def kept(self) -> "_Waiting":
        """A private copy in host memory.

        A sender may send all of its weights before any scales, which could fill the GPU.
        """
        return (
            self if self.owned else _Waiting(self.label, moved(self.tensor, _HOST, copy=True), True)
        )


def held(tensors: Iterable[Named]) -> list[Named]:
    """Collect the tensors into a list, cloning those whose memory the reader will reuse."""
    return [(name, t.clone() if getattr(t, _REUSED_BUFFER, False) else t) for name, t in tensors]


def role_of(name: str, tensor: Tensor) -> tuple[str, int | None]:
    """The tensor's plain name, and its role: 0 for a quantized weight, 1 for scales, or None."""
    if plain := scale_owner(name, tensor.dtype):
        return plain, 1
    try:
        plain = quantized_name(name, tensor.dtype, tensor.shape)
    except ValueError as error:
        raise CheckpointError(f"{name} {error}") from None
    return (name, None) if plain is None else (plain, 0)


def plain_names(tensors: Iterable[Named]) -> Iterator[str]:
    """Each tensor's plain name. A tensor in an unsupported format keeps its own name."""
    for name, tensor in tensors:
        if not is_redundant(name):
            try:
                yield role_of(name, tensor)[0]
            except CheckpointError:
                yield name


def _same_bytes(one: Tensor, other: Tensor) -> bool:
    as_bytes = (t.cpu().contiguous().view(-1).view(torch.uint8) for t in (one, other))
    return one.dtype == other.dtype and torch.equal(*as_bytes)


class WeightStream:
    def __init__(self, arrangement: Arrangement | None = None) -> None:
        self.arrangement = arrangement or Arrangement()
        # How error messages refer to a weight and to its scales, by the weight's plain name.
        self.labels: dict[str, tuple[str, str]] = {}
        self.discard_waiting()

    def discard_waiting(self) -> None:
        self._weights: dict[str, _Waiting] = {}
        self._scales: dict[str, _Waiting] = {}
        self._parts: dict[str, _Waiting] = {}
        self._square_stacks: dict[str, _Waiting] = {}
        # By plain name, the other half of a waiting tensor, as it arrived in a refused call.
        self._refused: dict[str, Tensor] = {}
        # Whether this load's stacks are [experts, K, N], once a non-square stack has shown it.
        self._transposed: bool | None = None

    def fork(self) -> "WeightStream":
        """A copy on which to try a call, so that a refused call leaves this stream unchanged."""
        other = copy.copy(self)
        vars(other).update({k: dict(v) for k, v in vars(self).items() if isinstance(v, dict)})
        return other

    def translate(self, tensors: Iterable[Named]) -> Iterator[Named]:
        """Yield each tensor as soon as it can load. The others wait for a later call."""
        try:
            for name, tensor in tensors:
                if getattr(tensor, _REUSED_BUFFER, False):
                    tensor = tensor.clone()
                for weight in self._paired(name, tensor):
                    for renamed in self.arrangement.as_in_checkpoints(*weight):
                        for arranged in self._unstacked(*renamed):
                            yield from self._with_partners(*arranged)
        except BaseException:
            self.discard_waiting()
            raise
        # Copy the tensors that still wait, because senders reuse their buffers.
        for waiting in (self._weights, self._scales, self._parts, self._square_stacks):
            waiting.update({name: item.kept() for name, item in waiting.items()})

    def translate_all(self, tensors: list[Named]) -> list[Named]:
        """Like `translate`, but first drop the waiting tensors that this call sends again.

        Otherwise a new weight could pair with old scales that are still waiting.
        """
        for name, tensor in tensors:
            plain, which = role_of(name, tensor)
            own, other = self._halves(which)
            own.pop(plain, None)
            self._parts.pop(plain, None)
            refused = self._refused.pop(plain, None)
            if refused is not None and not _same_bytes(refused, tensor):
                other.pop(plain, None)  # the waiting half belongs to another version
            if which != 1 and is_stack(plain, tensor) and tensor.shape[1] != tensor.shape[2]:
                self._transposed = None  # this call shows its own layout, which may be new
        return list(self.translate(tensors))

    def note_refusal(self, tensors: Iterable[Named]) -> None:
        """Remember the halves in a refused call, so that two versions are never paired.

        A waiting tensor whose other half was refused may pair only with the same bytes sent again.
        """
        for name, tensor in tensors:
            with suppress(CheckpointError):
                plain, which = role_of(name, tensor)
                own, other = self._halves(which)
                own.pop(plain, None)
                if plain in other:
                    self._refused[plain] = moved(tensor, _HOST, copy=True)

    def waiting_weights(self) -> list[Named]:
        """The quantized weights whose scales have not arrived, by plain name."""
        return [(name, half.tensor) for name, half in self._weights.items()]

    def waiting_parts(self) -> list[Named]:
        return [(name, part.tensor) for name, part in self._parts.items()]

    def waiting_stacks(self) -> list[Named]:
        return [(name, stack.tensor) for name, stack in self._square_stacks.items()]

    def unfinished(self) -> dict[str, str]:
        """An error message for each tensor that is still waiting, by plain name."""
        errors = {n: f"{w.label} came without its scales" for n, w in self._weights.items()}
        errors |= {n: f"{s.label} came without an FP8 weight" for n, s in self._scales.items()}
        for name in self._parts:
            others = [other for other in self.arrangement.partners(name) if other != name]
            errors[name] = f"{name} came without {' and '.join(others)}, which it is joined with"
        for name in self._square_stacks:
            errors[name] = (
                f"{name} is square, and came without the other stack of its layer, whose shape "
                "would show whether it is transposed"
            )
        return errors

    def finish(self) -> None:
        """End a load. Raises CheckpointError if a tensor still waits."""
        errors = self.unfinished()
        self.discard_waiting()
        self.labels = {}
        if errors:
            raise CheckpointError(next(iter(errors.values())))

    def _halves(self, role: int | None) -> tuple[dict[str, _Waiting], dict[str, _Waiting]]:
        """The table in which a tensor with this role waits, and the table of its other half."""
        return (self._scales, self._weights) if role == 1 else (self._weights, self._scales)

    def _paired(self, name: str, tensor: Tensor) -> Iterator[Named]:
        if is_redundant(name):
            return
        plain, which = role_of(name, tensor)
        if which is None:
            self._weights.pop(name, None)  # unquantized values supersede a waiting FP8 weight
            yield name, tensor
            return
        label = self.labels.get(plain, (name, name))[which]
        (self._weights, self._scales)[which][plain] = _Waiting(label, tensor)
        if plain in self._weights and plain in self._scales:
            weight, scales = self._weights.pop(plain), self._scales.pop(plain)
            yield plain, encode(weight.tensor, weight.label, scales.tensor, scales.label)

    def _unstacked(self, name: str, tensor: Tensor) -> Iterator[Named]:
        if not is_stack(name, tensor):
            yield name, tensor
            return
        facts = self.arrangement.facts
        self._square_stacks.pop(name, None)
        is_either = facts.family.stacks is Stacks.EITHER and not isinstance(tensor, QuantizedTensor)
        # Block FP8 keeps the layout of the model that it was made from, whichever that was.
        if not is_either and not (is_block_fp8(tensor) and facts.family.stacks is not Stacks.PLAIN):
            transposed = facts.family.stacks is Stacks.TRANSPOSED
            yield from self.arrangement.unstacked(name, tensor, transposed)
            return
        self._square_stacks[name] = _Waiting(name, tensor)
        if (shown := stack_is_transposed(name, tensor.shape, facts.hidden)) is not None:
            self._transposed = shown
        while self._transposed is not None and self._square_stacks:
            name, (_, stack, _) = self._square_stacks.popitem()
            transposed = self._transposed
            if is_block_fp8(stack):
                stack = transposed_blocks(stack) if transposed else stack
                transposed = facts.family.stacks is Stacks.TRANSPOSED
            yield from self.arrangement.unstacked(name, stack, transposed)

    def _with_partners(self, name: str, tensor: Tensor) -> Iterator[Named]:
        partners = self.arrangement.partners(name)
        if not partners:
            yield name, tensor
            return
        self._parts[name] = _Waiting(name, tensor)
        if all(partner in self._parts for partner in partners):
            parts = [(partner, self._parts.pop(partner).tensor) for partner in partners]
            # The model concatenates the parts, so those that waited in host memory must move to the
            # last part's device.
            yield from ((n, moved(t, tensor.device, copy=False)) for n, t in parts)
