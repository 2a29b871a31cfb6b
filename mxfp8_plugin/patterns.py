"""Sets of layer names, written as the various producers and our users write them."""

import fnmatch
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import regex

_GLOB_CHARACTERS = frozenset("*?[")
# Checkpoints bring their own regular expressions, and one can take for ever on a short name.
_MATCH_SECONDS = 1.0
_MOST_REPEATS = 100_000  # compiling unrolls them


def _compile(text: str, expression: str) -> regex.Pattern[str]:
    counts = regex.findall(r"\{(\d+)", expression)
    if math.prod(max(1.0, float(count)) for count in counts) > _MOST_REPEATS:
        raise ValueError(f"{text!r} repeats too often for a layer's name")
    try:
        return regex.compile(expression)
    except (regex.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{text!r} is not a valid pattern: {error}") from None


def _glob(text: str) -> str:
    return regex.sub(r"\\[Zz]$", "", fnmatch.translate(text))


@dataclass
class Patterns:
    """Plain names are looked up, not tried in turn: a list may name every expert."""

    texts: list[str] = field(default_factory=list)
    _whole: dict[str, str] = field(default_factory=dict)
    _runs: dict[str, str] = field(default_factory=dict)
    _expressions: dict[regex.Pattern[str], str] = field(default_factory=dict)

    @classmethod
    def of_parts(cls, texts: Iterable[str]) -> "Patterns":
        """Names or globs that match a run of whole dotted parts, or `re:` from the start."""
        patterns = cls(list(texts))
        for text in patterns.texts:
            run = text.strip(".").removesuffix(".weight")
            if text.startswith("re:"):
                patterns._expressions[_compile(text, text[3:])] = text
            elif _GLOB_CHARACTERS.isdisjoint(text):
                patterns._runs[run] = text
            else:
                patterns._expressions[_compile(text, rf"(?:.*\.)?{_glob(run)}(?:\..*)?$")] = text
        return patterns

    @classmethod
    def of_names(cls, texts: Iterable[str], globs: bool) -> "Patterns":
        """Whole names, globs over whole names if `globs`, or `re:` from the start."""
        patterns = cls(list(texts))
        for text in patterns.texts:
            if text.startswith("re:"):
                patterns._expressions[_compile(text, text[3:])] = text
            elif globs and not _GLOB_CHARACTERS.isdisjoint(text):
                patterns._expressions[_compile(text, _glob(text) + "$")] = text
            else:
                patterns._whole[text] = text
        return patterns

    def matching(self, name: str) -> set[str]:
        """The patterns, as they were written, that match this name."""
        found = {self._whole[name]} if name in self._whole else set()
        if self._runs:
            parts = name.split(".")
            runs = (".".join(parts[i:j]) for j in range(len(parts) + 1) for i in range(j))
            found.update(self._runs[run] for run in runs if run in self._runs)
        for expression, text in self._expressions.items():
            try:
                if expression.match(name, timeout=_MATCH_SECONDS):
                    found.add(text)
            except TimeoutError:
                raise ValueError(f"the pattern {text!r} takes too long on {name!r}") from None
        return found

    def __contains__(self, name: str) -> bool:
        return bool(self.matching(name))


def split_patterns(text: str) -> list[str]:
    """Split at commas, but not at one in a regular expression's {m,n}."""
    return [part.strip() for part in regex.split(r",(?!\d*})", text) if part.strip()]
