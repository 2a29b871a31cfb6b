"""Finds which of the numbers in a model's text is its final answer."""

import re
from decimal import Decimal

from mxfp8_evals.accuracy.numerals import NUMBER, plain, value

_THOUGHT = r"(?:seed:)?(?:think|thinking|thought|reasoning)"
# The last two forms in each are GPT-OSS's channels, with and without their special tokens.
_THOUGHT_BEGINS = re.compile(
    rf"<{_THOUGHT}>|\[THINK\]|◁think▷|<\|channel\|>analysis|\Aanalysis(?=[A-Z])"
)
_THOUGHT_ENDS = re.compile(rf"</{_THOUGHT}>|\[/THINK\]|◁/think▷|<\|channel\|>final|assistantfinal")
_NEXT_QUESTION = re.compile(
    r"Question:|^[#* ]{0,8}(?:(?:Question(?: \d+)?|Problem|Q|Human|User)\**:|\[Question\])",
    re.MULTILINE,
)

# These find the ways of giving an answer, in text that has been through `plain`.
_MARK = re.compile(r"####(?!#)[\s*_`:]*([^\n#]*)")
_NUMBERED_HEADING = re.compile(r"#+[\s*]*\d\d?(?:\**(?:[.):]| -)\** |\.\d [A-Z]|st |nd |rd |th )")
_BOX = re.compile(r"\\(?:boxed|fbox) ?\{((?:[^{}]|\{[^{}]*\})*)\}|<answer>([^<]*)</answer>")
_STATEMENT = re.compile(
    r"\b(?:final answer\**(?: is\b:?|:|(?=\n))|answer\**(?: is\b:?|:))[\s*]*"
    r"((?:(?!answer).)*)",  # the rest of the line, up to the next statement
    re.IGNORECASE,
)
_BOLD = re.compile(r"\*\*([^*\n]+)\*\*")
_SENTENCE_END = re.compile(r"[.!?]\** (?=\D)|\n")
_CLAUSE_END = re.compile(r"[.,;]\** | \(| because | since ")


def _reply(text: str) -> str:
    """The reply without the reasoning before it, or a question that the model made up after it."""
    # A chat template can open the reasoning itself, so its end alone is enough.
    text = plain(_THOUGHT_BEGINS.split(_THOUGHT_ENDS.split(text)[-1])[0])
    # A question that comes before every number only repeats the one that was asked.
    first = NUMBER.search(text)
    run_on = first and _NEXT_QUESTION.search(text, first.end())
    return text[: run_on.start()] if run_on else text


def _result(text: str) -> Decimal | None:
    """The 18 of "18 eggs in 2 days", and of "9 + 9 = 18"."""
    number = NUMBER.search(text.rpartition("=")[2]) or NUMBER.search(text)
    return value(number) if number else None


def _marks(text: str) -> list[re.Match[str]]:
    """Each "#### 18", and each heading that looks like one, such as "#### 1. Add them"."""
    return [mark for mark in _MARK.finditer(text) if NUMBER.match(mark[1])]


def has_mark(text: str) -> bool:
    return bool(_marks(_reply(text)))


def _opens_working(line: re.Match[str]) -> bool:
    """Whether a line like "#### 1. Add them" or "Answer: 9 are left" only starts the working."""
    below = line.string[line.end() :]
    if _NUMBERED_HEADING.match(line[0]):
        return bool(NUMBER.search(below))
    # "The answer is" and "Final answer" leave no doubt, and what follows them is a check.
    may_open = line[0].lower().startswith(("#", "answer:", "answer**:"))
    return may_open and any(map(str.isalpha, line[1])) and "=" in below


def _concluded(text: str, given: set[Decimal]) -> Decimal | None:
    """The answer in the last sentence that has a number."""
    sentence = next(filter(NUMBER.search, reversed(_SENTENCE_END.split(text))), "")
    if NUMBER.search(claim := sentence.partition(" because ")[0]):
        sentence = claim
    if NUMBER.search(result := sentence.rpartition("=")[2]):
        sentence = result
    bold = [part for part in _BOLD.findall(sentence) if NUMBER.search(part) and part[-1] != ":"]
    numbers = [value(number) for number in NUMBER.finditer(bold[-1] if bold else sentence)]
    # "She earns 18 in 7 days" ends on a number that the question gave, so prefer a new number,
    # and failing that, the result of the last calculation.
    new = [number for number in numbers if number not in given]
    calculated = [number for number in [_result(text)] if number in numbers and "=" in text]
    return (new or calculated or numbers)[-1] if numbers else None


def final_number(text: str, question: str = "") -> Decimal | None:
    """Takes the most explicit of the ways in which the text gives an answer."""
    text = _reply(text)
    marks = _marks(text)
    for mark in marks:
        if NUMBER.fullmatch(mark[1].rstrip("*_`% ")):
            return _result(mark[1])
    for box in reversed(list(_BOX.finditer(text))):
        if (number := _result(box[1] or box[2] or "")) is not None:
            return number
    statements = [found for found in _STATEMENT.finditer(text) if NUMBER.match(found[1])]
    last = max([*marks, *statements], key=re.Match.start, default=None)
    if last and not _opens_working(last):
        return _result(_CLAUSE_END.split(last[1])[0])
    return _concluded(text, set(map(value, NUMBER.finditer(plain(question)))))
