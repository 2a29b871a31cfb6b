"""Which of a served model's layers are quantized: the checkpoint's and the user's say."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile

from mxfp8_kernels.formats import MXFP8, Packing
from mxfp8_plugin.checkpoint.dialects.base import Dialect
from mxfp8_plugin.checkpoint.manifest import Matrix
from mxfp8_plugin.layer_names import Part, all_or_none, experts_of, module_of
from mxfp8_plugin.patterns import Patterns

STORED_UNQUANTIZED = "stored unquantized"
# Not a reason: the checkpoint has no tensor that this layer's name leads to.
UNKNOWN = "unknown"


def _key(module: str) -> tuple[str, ...]:
    """What SGLang's name for a layer shares with the checkpoint's: ("layers", "3", "q_proj")."""
    parts = module.split(".")
    number = next((i for i, part in enumerate(parts) if part.isdigit()), None)
    return (parts[-1],) if number is None else (*parts[max(0, number - 1) : number + 1], parts[-1])


def _likeness(a: str, b: str) -> tuple[int, int]:
    a_parts, b_parts = a.split("."), b.split(".")
    from_the_end = map(str.__eq__, reversed(a_parts), reversed(b_parts))
    return sum(takewhile(bool, from_the_end)), len({*a_parts} & {*b_parts})


def _names_in_draft(module: str, depth: int) -> list[str]:
    """What a draft may call this module, if it is of a prediction head stored with the target."""
    if "mtp" in module.split("."):
        return [module]
    match = re.fullmatch(r"(.*?)layers\.(\d{1,9})\.(.*)", module)
    if match is None or (index := int(match[2]) - depth) < 0:
        return []
    places = [f"layers.{index}", f"layers.{match[2]}", *(["decoder"] if index == 0 else [])]
    return [f"{match[1]}{place}.{match[3]}" for place in dict.fromkeys(places)]


class Coverage:
    """A wrong match here cannot give wrong weights: a layer refuses what it cannot load."""

    def __init__(
        self,
        ignore: Patterns,
        dialect: Dialect | None = None,
        matrices: Iterable[Matrix] = (),
        rename: Callable[[str], str] = lambda name: name,
        draft_from: int | None = None,
    ) -> None:
        """`rename` takes a weight's name in the checkpoint towards the model's.

        For a speculative draft, `draft_from` is the number of layers before its own.
        """
        self.unused_patterns = set(ignore.texts)
        self._ignore, self._dialect = ignore, dialect
        self._stored: dict[tuple[str, ...], dict[str, list[Matrix]]] = defaultdict(dict)
        modules = [(module_of(rename(matrix.name)), matrix) for matrix in matrices]
        self.serialized = any(matrix.quantized for _, matrix in modules)
        if draft_from is not None:
            own = [(new, m) for old, m in modules for new in _names_in_draft(old, draft_from)]
            modules = own or modules
        for module, matrix in modules:
            module = experts_of(module) or module
            self._stored[_key(module)].setdefault(module, []).append(matrix)

    def stored_modules(self) -> list[str]:
        return [module for modules in self._stored.values() for module in modules]

    def why_not(self, layer: str, parts: Sequence[Part]) -> str | None:
        """Why the layer stays unquantized, or UNKNOWN. Raises ValueError if its parts disagree."""
        hits = {part[0]: set().union(*map(self._ignore.matching, part)) for part in parts}
        if all_or_none(layer, "ignored", {name: bool(hit) for name, hit in hits.items()}):
            self.unused_patterns.difference_update(*hits.values())
            return "ignored"
        if self._dialect is None and not self.serialized:
            return None
        stored = self._find(layer, parts)
        if self.serialized:
            if not stored:
                return UNKNOWN
            quantized = all_or_none(layer, "quantized", {m.module: m.quantized for m in stored})
            return None if quantized else STORED_UNQUANTIZED
        assert self._dialect is not None
        names = [(matrix.module, layer) for matrix in stored] or parts
        skipped = {part[0]: not self._dialect.quantizes(*part) for part in names}
        return "left out by the config" if all_or_none(layer, "left out", skipped) else None

    def packing(self, experts: str) -> Packing:
        """How that layer of experts is stored, under groups that divide all of its own."""
        stored = [matrix.packing for matrix in self._nearest(experts_of(experts) or experts)]
        return stored[0].within(*(packing.group for packing in stored)) if stored else MXFP8

    def _find(self, layer: str, parts: Sequence[Part]) -> list[Matrix]:
        if experts := experts_of(layer):
            return self._nearest(experts)
        found = [self._nearest(part[0]) or self._nearest(layer) for part in parts]
        return [matrix for matrices in found for matrix in matrices] if all(found) else []

    def _nearest(self, name: str) -> list[Matrix]:
        candidates = self._stored.get(_key(name), {})
        return candidates[max(candidates, key=lambda c: _likeness(c, name))] if candidates else []
