"""Applies the policy to a served model, by matching SGLang's layer names to the checkpoint's."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import takewhile

from mxfp8_kernels.host import MXFP8, WeightFormat
from mxfp8_plugin.checkpoint.layer_names import all_or_none, experts_of, in_tower, module_of
from mxfp8_plugin.checkpoint.manifest import Matrix
from mxfp8_plugin.policy.rules import Decision, Layer, Policy


def _key(module: str) -> tuple[str, ...]:
    """A key that SGLang's name and the checkpoint's share, such as ("layers", "3", "q_proj").

    A tower's layers have keys of their own, since they may be named like the language model's.
    """
    parts, tower = module.split("."), ("tower",) * in_tower(module)
    number = next((i for i, part in enumerate(parts) if part.isdigit()), None)
    place = [] if number is None else parts[max(0, number - 1) : number + 1]
    return (*tower, *place, parts[-1])


def _similarity(a: str, b: str) -> tuple[int, int, int]:
    """Score two names by common trailing components, all common components, and depth in the layer.

    The depth tells DeepSeek-V4's `attn.wkv` from its `attn.compressor.wkv`.
    """
    a_parts, b_parts = a.split("."), b.split(".")
    from_the_end = map(str.__eq__, reversed(a_parts), reversed(b_parts))
    depths = [re.sub(r".*?\.\d+\.", "", name, count=1).count(".") for name in (a, b)]
    common = len({*a_parts} & {*b_parts})
    return sum(takewhile(bool, from_the_end)), common, -abs(depths[0] - depths[1])


def _names_in_draft(module: str, depth: int) -> list[str]:
    """The names that a draft model may give this module of the target's checkpoint.

    The list is empty unless the module belongs to a multi-token prediction head.
    """
    if "mtp" in module.split("."):
        return [module]
    match = re.fullmatch(r"(.*?)layers\.(\d{1,9})\.(.*)", module)
    if match is None or (index := int(match[2]) - depth) < 0:
        return []
    places = [f"layers.{index}", f"layers.{match[2]}", *(["decoder"] if index == 0 else [])]
    return [f"{match[1]}{place}.{match[3]}" for place in dict.fromkeys(places)]


class Coverage:
    """Finds each served layer's tensors in the checkpoint, and asks the policy about the layer.

    The matching is heuristic. A wrong match cannot give wrong weights, because a layer refuses a
    tensor that it cannot load.
    """

    def __init__(
        self,
        policy: Policy,
        matrices: Iterable[Matrix] = (),
        rename: Callable[[str], str] = lambda name: name,
        draft_from: int | None = None,
    ) -> None:
        """`rename` applies the model class's own renaming to a weight's name in the checkpoint.

        For a speculative draft, `draft_from` is the target model's number of layers.
        """
        self.unused_patterns = set(policy.ignore.texts)
        self.policy = policy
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

    def decide(self, layer: Layer) -> Decision:
        """Decide for one served layer. Raises ValueError if its parts disagree."""
        self.unused_patterns -= self.policy.patterns_matching(layer)
        stored = self._find(layer)
        if self.serialized:
            quantized = {matrix.module: matrix.quantized for matrix in stored}
            is_quantized = not stored or all_or_none(layer.name, "quantized", quantized)
            decision = self.policy.decide(layer._replace(stored_quantized=is_quantized))
            return decision._replace(is_final=bool(stored) or not decision.quantized)
        # A config's lists use the checkpoint's names, but the user's patterns use SGLang's.
        return self.policy.decide(layer._replace(stored_as=[matrix.module for matrix in stored]))

    def weight_format(self, experts: str) -> WeightFormat:
        """The stored format of an MoE layer, with a group size that divides every expert's."""
        stored = [matrix.weight_format for matrix in self._nearest(experts_of(experts) or experts)]
        return (
            stored[0].within(*(weight_format.group for weight_format in stored))
            if stored
            else MXFP8
        )

    def _find(self, layer: Layer) -> list[Matrix]:
        if experts := experts_of(layer.name):
            return self._nearest(experts)
        found = [self._nearest(part[0]) or self._nearest(layer.name) for part in layer.parts]
        return [matrix for matrices in found for matrix in matrices] if all(found) else []

    def _nearest(self, name: str) -> list[Matrix]:
        candidates = self._stored.get(_key(name), {})
        return candidates[max(candidates, key=lambda c: _similarity(c, name))] if candidates else []
