"""A saved run: a line of settings, then a line for each answer as it comes."""

import json
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

from mxfp8_evals.accuracy.problems import final_number, json_lines

FORMAT = 1


class Answer(NamedTuple):
    question: str
    expected: str  # the number
    text: str
    tokens: int | None
    seconds: float
    cut_short: bool

    @property
    def is_valid(self) -> bool:
        return final_number(self.text) is not None

    @property
    def is_right(self) -> bool:
        return self.is_valid and final_number(self.text) == final_number(self.expected)


def read(path: Path) -> tuple[dict[str, Any], dict[str, Answer]]:
    """The settings, and the answers by question. A line that a kill cut short is left out."""
    rows = json_lines(path, may_end_early=True)
    _, head = next(rows, ("", None))
    if not isinstance(head, dict) or not isinstance(head.get("settings"), dict):
        raise ValueError(f"{path} is no run that `mxfp8 eval gsm8k` saved")
    if head.get("format") != FORMAT:
        raise ValueError(f"{path} has format {head.get('format')!r}; this release reads {FORMAT}")
    types, answers = {**get_type_hints(Answer), "seconds": float | int}, {}
    for place, row in rows:
        if not isinstance(row, dict) or not all(
            isinstance(row.get(k), t) for k, t in types.items()
        ):
            raise ValueError(f"{place} is no saved answer")
        answers[row["question"]] = Answer(*map(row.get, Answer._fields))  # type: ignore[arg-type]
    return head["settings"], answers


def _line(answer: Answer) -> str:
    return json.dumps({**answer._asdict(), "right": answer.is_right}) + "\n"


def resume(path: Path, settings: dict[str, Any]) -> dict[str, Answer]:
    """The answers that the file has, which is left ready for `append`."""
    answers: dict[str, Answer] = {}
    if path.exists() and path.stat().st_size:
        saved, answers = read(path)
        key = next((key for key in settings if saved.get(key) != settings[key]), None)
        if key and answers:
            raise ValueError(
                f"{path} was run with {key} {saved.get(key)!r}, not {settings[key]!r}; "
                "give this run another --save"
            )
    head = json.dumps({"format": FORMAT, "settings": settings}) + "\n"
    draft = path.with_name(f"{path.name}.tmp")
    draft.write_text(head + "".join(map(_line, answers.values())))
    draft.replace(path)
    return answers


def append(path: Path, answer: Answer) -> None:
    with path.open("a") as file:
        file.write(_line(answer))
