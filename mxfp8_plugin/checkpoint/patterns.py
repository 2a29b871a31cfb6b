"""Matches layer names against the names, globs and regular expressions of ignore lists."""

import fnmatch
from collections.abc import Iterable
from dataclasses import dataclass, field

import regex

_GLOB_CHARACTERS = frozenset("*?[")
# A regular expression from a checkpoint's config can backtrack for ever, even on a short name.
_MATCH_SECONDS = 1.0
_MAX_REPEATS = 100_000  # compiling unrolls counted repeats, which takes time and memory
_TOKEN = regex.compile(r"\\.|\[\^?\]?(?:\\.|[^\]])*\]|\{\d+(?:,\d*)?\}|.", regex.DOTALL)
# Exporters write a list of plain names as regular expressions of this form.
_ESCAPED_NAME = regex.compile(r"(?:\^|\.\*\??|\(\?:)*+((?:\w|\\\.)++)(?:\$|\.\*|\))*+")


def _unrolled_size(expression: str) -> int:
    """Estimate an expression's compiled size. Counted repeats multiply only when nested."""
    groups, last = [0], 1  # the size of each open group, and of what a count would repeat
    for token in _TOKEN.findall(expression):
        if token == "(":
            groups.append(0)
        elif token == ")" and len(groups) > 1:
            last = max(1, groups.pop())
            groups[-1] += last
        elif count := regex.match(r"\{(\d{1,12})", token):
            groups[-1] += last * max(0, int(count[1]) - 1)
            last *= max(1, int(count[1]))
        elif not token.isspace():  # a verbose pattern may have spaces before a count
            last = 1
            groups[-1] += 1
    return sum(groups)


def _compile(text: str, expression: str) -> regex.Pattern[str]:
    if _unrolled_size(expression) > _MAX_REPEATS:
        raise ValueError(f"{text!r} repeats too often for a layer's name")
    try:
        return regex.compile(expression)
    except (regex.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{text!r} is not a valid pattern: {error}") from None


def _glob(text: str) -> str:
    return regex.sub(r"\\[Zz]$", "", fnmatch.translate(text))


def _required_run(text: str) -> str:
    """A run of whole dot-separated components that every match must contain, or "" if unknown."""
    if not text.startswith("re:"):
        literal = "" if "[" in text else max(regex.split(r"[*?]", text), key=len)
    elif match := _ESCAPED_NAME.fullmatch(text[3:]):
        literal = match[1].replace("\\", "")
    else:
        literal = ""
    return ".".join(literal.strip(".").split(".")[1:-1])


@dataclass
class Patterns:
    """A set of patterns, indexed by the name components that each one requires.

    An ignore list may name every expert, so trying each pattern on each name would take quadratic
    time.
    """

    texts: list[str] = field(default_factory=list)
    _whole: dict[str, str] = field(default_factory=dict)
    _runs: dict[str, str] = field(default_factory=dict)
    _expressions: dict[str, list[tuple[regex.Pattern[str], str]]] = field(default_factory=dict)

    @classmethod
    def of_parts(cls, texts: Iterable[str]) -> "Patterns":
        """Names and globs match any run of whole dot-separated components of a name.

        A pattern that starts with `re:` is a regular expression, matched from the name's start.
        """
        patterns = cls(list(texts))
        for text in patterns.texts:
            run = text.strip(".").removesuffix(".weight")
            if text.startswith("re:"):
                patterns._add(text, text[3:])
            elif _GLOB_CHARACTERS.isdisjoint(text):
                patterns._runs[run] = text
            else:
                patterns._add(text, rf"(?:.*\.)?{_glob(run)}(?:\..*)?$")
        return patterns

    @classmethod
    def of_names(cls, texts: Iterable[str], globs: bool) -> "Patterns":
        """Names, and globs if `globs` is set, match a whole name. `re:` is as in `of_parts`."""
        patterns = cls(list(texts))
        for text in patterns.texts:
            if text.startswith("re:"):
                patterns._add(text, text[3:])
            elif globs and not _GLOB_CHARACTERS.isdisjoint(text):
                patterns._add(text, _glob(text) + "$")
            else:
                patterns._whole[text] = text
        return patterns

    def _add(self, text: str, expression: str) -> None:
        compiled = _compile(text, expression)
        self._expressions.setdefault(_required_run(text), []).append((compiled, text))

    def matching(self, name: str) -> set[str]:
        """The patterns, as they were written, that match this name."""
        found = {self._whole[name]} if name in self._whole else set()
        if not self._runs and not self._expressions:
            return found
        parts = name.split(".")
        runs = {".".join(parts[i:j]) for j in range(len(parts) + 1) for i in range(j)}
        found.update(self._runs[run] for run in runs if run in self._runs)
        for run in runs | {""}:
            for expression, text in self._expressions.get(run, ()):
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


def ignore_patterns(ignore: str | Iterable[str]) -> Patterns:
    """The patterns in a value of MXFP8_IGNORE, or in several."""
    text = ignore if isinstance(ignore, str) else ",".join(ignore)
    return Patterns.of_parts(split_patterns(text))
