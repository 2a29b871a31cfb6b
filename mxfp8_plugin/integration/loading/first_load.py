"""A model's first load: which files it reads, and that no parameter is left without a value."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mxfp8_plugin.checkpoint.arrangement import Named
from mxfp8_plugin.checkpoint.files import CheckpointError
from mxfp8_plugin.checkpoint.manifest import Manifest, read_headers
from mxfp8_plugin.checkpoint.weight_files import INDEX
from mxfp8_plugin.integration.layers.method import quantized_layers
from mxfp8_plugin.runtime.state import state_of
from mxfp8_plugin.weights.update.constants import initial_vectors
from mxfp8_plugin.weights.update.writes import Gap, is_optional

logger = logging.getLogger(__name__)

# Written to each element's top 16 bits. In each float type it is a NaN that no arithmetic makes.
_UNSET = 0xFFA5 - 0x1_0000
_ELEMENTS_AT_ONCE = 1 << 26

_manifests: ContextVar[list[Manifest] | None] = ContextVar("manifests", default=None)


def choose_weight_files(
    original: Callable[..., list[str]],
    found: list[str],
    folder: str,
    index: str,
    allow_patterns: list[str] | None = None,
) -> list[str]:
    """Give SGLang the files that belong to the checkpoint. It asks after any download."""
    manifests = _manifests.get()
    if manifests is None or index != INDEX or allow_patterns or not Path(folder).is_dir():
        return original(found, folder, index, allow_patterns)
    manifests.append(manifest := Manifest(Path(folder)))
    read_headers(manifest)
    manifest.raise_errors()
    for path in manifest.strays:
        logger.warning("%s is no part of the checkpoint, and is not read", path)
    return [str(path) for path in sorted({entry.path for entry in manifest.entries.values()})]


def load(model: Any, weights: Iterable[Named], load: Callable[[Iterable[Named]], Any]) -> Any:
    """Run the model's own `load` for the first time. Raises CheckpointError for what it lacks."""
    state, manifests = state_of(model), list[Manifest]()
    given: dict[str, Sequence[int]] = {}

    def recorded(tensors: Iterable[Named]) -> Iterator[Named]:
        for name, tensor in tensors:
            given[name] = tensor.shape
            yield name, tensor

    unset, token = _Unset(model), _manifests.set(manifests)
    try:
        result = load(recorded(state.stream.translate(_once_each(weights, manifests))))
    finally:
        _manifests.reset(token)
    state.stream.finish()
    for manifest in manifests:
        manifest.check_unchanged()
    gaps, places = unset.gaps(), []
    for name, _, method in quantized_layers(model):
        for weight in method.weights:
            if place := weight.live.first_unwritten():
                size = weight.packed().data.numel()
                gaps.append(Gap(f"{name}.{weight.name}", size, size))
                places.append(f"{name} got no weights, from {place}")
    if lacking := state.needs.lacking(gaps, given, towers=True):
        where = manifests[0].folder if manifests else "the checkpoint"
        strays = [path.name for manifest in manifests for path in manifest.strays]
        first = places[0] if places else "A parameter got no weights"
        raise CheckpointError(
            f"{first}: {where} lacks {lacking}, or has it under a name that the model does not know"
            + (f". {strays[0]} was not read, because no {INDEX} lists it" if strays else "")
        )
    unset.restore()
    return result


def _once_each(weights: Iterable[Named], manifests: list[Manifest]) -> Iterator[Named]:
    """Drop a tensor's identical copy in another file, which would wait for scales in vain."""
    seen = set()
    for name, tensor in weights:
        if name not in seen:
            yield name, tensor
        if any(name in manifest.repeated for manifest in manifests):
            seen.add(name)


def _marks(parameter: Tensor) -> Tensor:
    """The top 16 bits of each element."""
    flat = parameter.detach().view(-1)
    return flat.view(torch.int16)[parameter.itemsize // 2 - 1 :: parameter.itemsize // 2]


class _Unset:
    """Marks the unquantized parameters, so that what no loader overwrites shows afterwards.

    Models load from several threads and in many ways, so their writes cannot be watched.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._constants = initial_vectors(model)
        self._gaps: list[Gap] = []
        for parameter in self._parameters().values():
            _marks(parameter).fill_(_UNSET)

    def _parameters(self) -> dict[str, Tensor]:
        return {
            name: parameter
            for name, parameter in self._model.named_parameters()
            if parameter.is_floating_point() and parameter.itemsize > 1
            if parameter.is_contiguous() and not is_optional(name, parameter)
        }

    def gaps(self) -> list[Gap]:
        def unwritten(parameter: Tensor) -> int:
            parts = _marks(parameter).split(_ELEMENTS_AT_ONCE)
            return sum(int((part == _UNSET).count_nonzero()) for part in parts)

        gaps = (
            Gap(name, unwritten(p), p.numel(), p.ndim < 2) for name, p in self._parameters().items()
        )
        self._gaps = [gap for gap in gaps if gap.unwritten]
        return list(self._gaps)

    def restore(self) -> None:
        """Replace the marks in optional parameters with their initial values, or with zeros."""
        parameters = self._parameters()
        for name, *_ in self._gaps:
            values = parameters[name].detach().view(-1)
            unset = _marks(values) == _UNSET
            if (built := self._constants.get(name)) is None:
                values.masked_fill_(unset, 0)
            else:
                values[unset] = built.to(values).view(-1)[unset]
