"""Which layers stay unquantized."""

import fnmatch
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

# Routers and output heads that some models build as ordinary linear layers.
_ALWAYS_KEPT = {"gate", "router", "shared_expert_gate", "lm_head"}

# A served layer and the checkpoint's layers that it holds. A model class may declare more.
_FUSED: Mapping[str, Sequence[str]] = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
}
_EXPERT_PARTS = (
    ("gate_proj", "w1", "gate_up_proj"),
    ("up_proj", "w3", "gate_up_proj"),
    ("down_proj", "w2", "down_proj"),
)

# One of the checkpoint's layers, under every name that it may go by.
Part = tuple[str, ...]


@dataclass(frozen=True)
class Pattern:
    text: str
    regex: re.Pattern[str]

    def matches(self, name: str) -> bool:
        return self.regex.match(name) is not None


def user_pattern(text: str) -> Pattern:
    """`re:` and a regex that matches from the start, or a glob over a run of whole dotted parts."""
    if text.startswith("re:"):
        try:
            return Pattern(text, re.compile(text[3:]))
        except re.error as error:
            raise ValueError(f"{text!r} is not a valid regular expression: {error}") from None
    glob = re.sub(r"\\[Zz]$", "", fnmatch.translate(text.strip(".").removesuffix(".weight")))
    return Pattern(text, re.compile(rf"(?:.*\.)?{glob}(?:\..*)?$"))


def is_router_or_head(name: str) -> bool:
    return not _ALWAYS_KEPT.isdisjoint(name.split("."))


def linear_parts(name: str, fused: Mapping[str, Sequence[str]]) -> list[Part]:
    parent, dot, leaf = name.rpartition(".")
    return [(parent + dot + part, name) for part in {**_FUSED, **fused}.get(leaf, [leaf])]


def expert_parts(name: str, experts: int) -> list[Part]:
    return [
        (f"{name}.{expert}.{usual}", f"{name}.{expert}.{numbered}", f"{name}.{stacked}", name)
        for expert in range(experts)
        for usual, numbered, stacked in _EXPERT_PARTS
    ]


def matching(patterns: Iterable[Pattern], name: str, parts: Sequence[Part]) -> set[str]:
    """The patterns that leave this layer out. Raises ValueError if they cover only some of it."""
    hits = [{p.text for p in patterns if any(map(p.matches, part))} for part in parts]
    if any(hits) and not all(hits):
        ignored = next(part for part, hit in zip(parts, hits, strict=True) if hit)
        other = next(part for part, hit in zip(parts, hits, strict=True) if not hit)
        raise ValueError(
            f"{ignored[0]} is ignored but {other[0]} is not, and they are served as one layer. "
            f"Ignore all of {name}, or none of it"
        )
    return set().union(*hits)
