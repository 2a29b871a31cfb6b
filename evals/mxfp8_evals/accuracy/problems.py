"""Reads GSM8K's problems, from a folder or from the hub."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import snapshot_download

from mxfp8_evals.accuracy.extraction import final_number, has_mark
from mxfp8_plugin.checkpoint.files import asking_the_hub


class Problem(NamedTuple):
    question: str
    answer: str


def label(problem: Problem) -> str:
    return f"{final_number(problem.answer):f}"


def json_lines(path: Path, may_end_early: bool = False) -> Iterator[tuple[str, Any]]:
    """Yields each row of a JSON Lines file, after its location for use in error messages."""
    content = path.read_bytes()
    try:
        # Not splitlines, which also splits at characters that JSON strings may hold.
        lines = re.split(r"\r\n?|\n", content.decode(json.detect_encoding(content)))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8: {error}") from None
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield f"{path}, line {number}", json.loads(line)
        except (ValueError, RecursionError) as error:
            if not (may_end_early and number == len(lines)):
                raise ValueError(f"{path}, line {number} is not JSON: {error}") from None


def _checked(rows: Iterable[tuple[str, Any]]) -> Iterator[Problem]:
    for place, row in rows:
        texts = [row.get(key) if isinstance(row, dict) else None for key in Problem._fields]
        question, answer = (text.strip() if isinstance(text, str) else "" for text in texts)
        if not question or not answer:
            raise ValueError(f'{place} needs a "question" and an "answer", as text')
        if not has_mark(answer):
            raise ValueError(f'{place} has no "#### NUMBER" in its answer')
        yield Problem(question, answer)


def _from_hub(dataset: str, split: str) -> Iterator[tuple[str, Any]]:
    from pyarrow import parquet  # slow, and only this needs it

    pattern = f"main/{split}-*.parquet"
    with asking_the_hub(f"cannot download {dataset}, so try --data"):
        folder = Path(snapshot_download(dataset, repo_type="dataset", allow_patterns=[pattern]))
    for file in sorted(folder.glob(pattern)):
        for number, row in enumerate(parquet.read_table(file).to_pylist(), 1):
            yield f"{dataset}/{file.name}, row {number}", row


def read(split: str, folder: Path | None, platinum: bool) -> list[Problem]:
    if folder is not None:
        return list(_checked(json_lines(folder / f"{split}.jsonl")))
    dataset = "madrylab/gsm8k-platinum" if platinum and split == "test" else "openai/gsm8k"
    return list(_checked(_from_hub(dataset, split)))
