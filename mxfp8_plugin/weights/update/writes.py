"""Tracks which elements of a model's parameters a load wrote, and whether the gaps matter."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor, nn

from mxfp8_plugin.checkpoint.completeness import Shapes, missing_tensors, some
from mxfp8_plugin.checkpoint.layer_names import in_any_layer, in_tower, layer_number

_OPTIONAL = (".k_scale", ".v_scale", "_mxfp8")  # `_mxfp8` scales load with their weight


class Gap(NamedTuple):
    """A parameter of `size` elements, of which `unwritten` got no value."""

    name: str
    unwritten: int
    size: int
    is_vector: bool = False  # true of norms and biases, which a model may initialize by itself


def is_optional(name: str, parameter: Tensor) -> bool:
    return name.endswith(_OPTIONAL) or parameter.numel() == 0 or parameter.is_meta


def _covered(ranges: Iterable[range]) -> int:
    total = reached = 0
    for span in sorted(ranges, key=lambda span: span.start):
        total += max(0, span.stop - max(span.start, reached))
        reached = max(reached, span.stop)
    return total


@dataclass
class Writes:
    """The ranges of flat element indices that were written, by parameter name."""

    runs: dict[str, set[range]] = field(default_factory=lambda: defaultdict(set))

    def add(self, name: str, first: int, view: Tensor) -> None:
        """Record a write to `view`, which starts at element `first` of the parameter `name`."""
        sizes, strides = list(view.shape), list(view.stride())
        length, starts = 1, [first]
        while sizes and (strides[-1] == length or sizes[-1] == 1):
            length *= sizes.pop()
            strides.pop()
        if len(sizes) == view.ndim:  # nothing is contiguous: approximate the view by one range
            self.runs[name].add(range(first, first + view.numel()))
            return
        for size, stride in zip(sizes, strides, strict=True):
            starts = [start + index * stride for start in starts for index in range(size)]
        self.runs[name].update(range(start, start + length) for start in starts)

    def update(self, other: "Writes") -> None:
        for name, runs in other.runs.items():
            self.runs[name] |= runs

    def gaps(self, model: nn.Module) -> list[Gap]:
        gaps = (
            Gap(name, p.numel() - _covered(self.runs.get(name, ())), p.numel(), p.ndim < 2)
            for name, p in model.named_parameters()
            if not is_optional(name, p)
        )
        return [gap for gap in gaps if gap.unwritten > 0]


def _key(name: str) -> tuple[object, ...]:
    """A key that a parameter's name shares with its stored tensor's, whatever their prefixes."""
    return in_tower(name), layer_number(name), *name.split(".")[-2:]


@dataclass(frozen=True)
class Needs:
    """Decides whether a load that should be complete gave a served model all that it needs."""

    config: Mapping[str, Any] = field(default_factory=dict)
    # Heads and embeddings that SGLang shares with another model, or never reads.
    unused: frozenset[str] = frozenset()
    is_draft: bool = False
    parameters: Collection[str] = ()

    @cached_property
    def _layers_with(self) -> Counter[str]:
        return Counter(map(in_any_layer, self.parameters))

    def lacking(self, gaps: list[Gap], given: Shapes, towers: bool) -> str | None:
        """Name what a load lacks, for an error message, or return None if no gap matters.

        `given` has the shapes of the loaded tensors, and `gaps` the parameters that they left
        unwritten. Gaps in vision and audio towers count only if `towers` is set.
        """
        gaps = [g for g in gaps if g.name not in self.unused and (towers or not in_tower(g.name))]
        if not gaps:
            return None
        # A draft's config may describe its target model, so it cannot show what the draft needs.
        missing = None if self.is_draft else missing_tensors(self.config, given)
        if missing is not None and (names := missing.language_model + missing.towers * towers):
            return some(names)
        keys, is_whole = set(map(_key, given)), missing is not None and missing.is_certain
        # If transformers cannot confirm that the checkpoint is whole, an unwritten vector is
        # excused only if it is unwritten in every layer.
        layers = Counter(in_any_layer(gap.name) for gap in gaps if gap.unwritten == gap.size)

        def is_sglangs_own(gap: Gap) -> bool:
            """Whether the gap is padding, or a vector that only SGLang's class has."""
            if gap.unwritten < gap.size:
                return is_whole and 2 * gap.unwritten < gap.size
            in_no_layer = (
                1 < layers[in_any_layer(gap.name)] == self._layers_with[in_any_layer(gap.name)]
            )
            return gap.is_vector and _key(gap.name) not in keys and (is_whole or in_no_layer)

        return some([gap.name for gap in gaps if not is_sglangs_own(gap)]) or None
