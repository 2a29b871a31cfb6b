"""The file of a saved run: one JSON line of settings, then one line per answer."""

import fcntl
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, get_type_hints

from mxfp8_evals.accuracy.extraction import final_number
from mxfp8_evals.accuracy.problems import json_lines

FORMAT = 1


class Answer(NamedTuple):
    question: str
    expected: str  # the right answer, as a number
    text: str
    tokens: int | None
    seconds: float
    cut_short: bool

    @property
    def number(self) -> Decimal | None:
        return final_number(self.text, self.question)

    @property
    def is_valid(self) -> bool:
        return self.number is not None

    @property
    def is_right(self) -> bool:
        return (number := self.number) is not None and number == final_number(self.expected)


def read(path: Path) -> tuple[dict[str, Any], dict[str, Answer]]:
    """The settings, and the answers by question. A truncated last line is ignored."""
    rows = json_lines(path, may_end_early=True)
    _, head = next(rows, ("", None))
    if not isinstance(head, dict) or not isinstance(head.get("settings"), dict):
        raise ValueError(f"{path} is no run that `mxfp8 eval gsm8k` saved")
    if head.get("format") != FORMAT:
        raise ValueError(f"{path} has format {head.get('format')!r}; this release reads {FORMAT}")
    if not isinstance(head["settings"].get("server", {}), dict):
        raise ValueError(f'{path} has a "server" that is no JSON object')
    types, answers = {**get_type_hints(Answer), "seconds": float | int}, {}
    for place, row in rows:
        if not isinstance(row, dict) or not all(
            isinstance(row.get(k), t) for k, t in types.items()
        ):
            raise ValueError(f"{place} is no saved answer")
        answers[row["question"]] = Answer(*map(row.get, Answer._fields))  # type: ignore[arg-type]
    return head["settings"], answers


def _line(answer: Answer) -> bytes:
    return json.dumps({**answer._asdict(), "right": answer.is_right}).encode() + b"\n"


def _whole_lines(content: bytes) -> bytes:
    """The content without its last line, if a killed process left that line incomplete."""
    start = max(content.rfind(b"\n"), content.rfind(b"\r")) + 1
    try:
        json.loads(content[start:])
    except (ValueError, RecursionError):
        return content[:start]
    return content


class Run:
    """A file that is open for more answers. What it already holds is never rewritten."""

    def __init__(
        self, path: Path, file: BinaryIO, server: dict[str, Any], answers: dict[str, Answer]
    ) -> None:
        self.path, self._file = path, file
        self.server = server  # what is known of the server that gave the saved answers
        self.saved = answers
        self.new: list[Answer] = []
        file.seek(0)
        self._kept = _whole_lines(file.read())

    def append(self, answer: Answer) -> None:
        if not self.new:
            self._file.truncate(len(self._kept))
            self._file.write(b"" if self._kept.endswith(b"\n") else b"\n")
        self._file.write(_line(answer))
        self._file.flush()
        self.new.append(answer)

    def set_aside(self) -> Path:
        """Moves the new answers to a file without settings, which no command takes for a run."""
        handle, name = tempfile.mkstemp(prefix=f"{self.path.name}.mixed-", dir=self.path.parent)
        with open(handle, "wb") as file:
            file.writelines(map(_line, self.new))
            file.flush()
            os.fsync(file)
        self._file.truncate(len(self._kept))
        self.new.clear()
        return Path(name)


@contextmanager
def resume(path: Path, settings: dict[str, Any], server: dict[str, Any]) -> Iterator[Run]:
    """Refuses other settings. The caller must check `Run.server` before using `Run.saved`."""
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is no plain file; give this run another --save")
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another command is saving to {path}") from None
        except OSError:  # some clusters' file systems have no locks
            pass
        saved, answers = read(path) if path.stat().st_size else ({}, {})
        if not answers:
            saved = {**settings, "server": server}
            file.truncate(0)
            file.write(json.dumps({"format": FORMAT, "settings": saved}).encode() + b"\n")
            file.flush()
        if key := next((key for key in settings if saved.get(key) != settings[key]), None):
            raise ValueError(
                f"{path} was run with {key} {saved.get(key)!r}, not {settings[key]!r}; "
                "give this run another --save"
            )
        file.seek(0)
        if not json.detect_encoding(file.read(4)).startswith("utf-8"):
            raise ValueError(f"{path} must be converted back to UTF-8 to take more answers")
        yield Run(path, file, saved.get("server", {}), answers)
