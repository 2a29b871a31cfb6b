"""Which questions are asked, and how each is put to a model after its examples."""

import argparse
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mxfp8_evals.accuracy import problems
from mxfp8_evals.accuracy.problems import Problem
from mxfp8_plugin.cli import console

STOP = ["Question:"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--prompt", choices=["chat", "completion"], default="chat", help="default: chat")
    add("--num-shots", type=console.count, default=8, help="default: 8")
    add("--num-questions", type=console.positive, help="the first so many (default: all)")
    add("--max-tokens", type=console.positive, default=512, help="default: 512")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--platinum", action="store_true", help="GSM8K-Platinum's questions")
    source.add_argument("--data", type=Path, help="a folder with train.jsonl and test.jsonl")


def choose(args: argparse.Namespace) -> tuple[list[Problem], list[Problem]]:
    """The examples and the questions."""
    shots = problems.read("train", args.data, False)[: args.num_shots] if args.num_shots else []
    if len(shots) < args.num_shots:
        raise ValueError(f"--num-shots is {args.num_shots}, but there are {len(shots)} examples")
    asked = problems.read("test", args.data, args.platinum)[: args.num_questions]
    if not asked:
        raise ValueError("the test set holds no questions")
    if len({problem.question for problem in asked}) < len(asked):
        raise ValueError("the test set holds a question twice")
    return shots, asked


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


def settings(args: argparse.Namespace, model: str, shots: list[Problem]) -> dict[str, Any]:
    """What a saved run must share with the command that resumes it."""
    flags = {name: vars(args)[name] for name in ("prompt", "num_shots", "max_tokens", "platinum")}
    return {**flags, "model": model, "examples": digest(shots)}


def _asked(question: str) -> str:
    return f"Question: {question}\nAnswer:"


def chat(shots: Sequence[Problem], question: str) -> list[dict[str, str]]:
    turns = [text for shot in shots for text in (_asked(shot.question), shot.answer)]
    return [
        {"role": "assistant" if index % 2 else "user", "content": text}
        for index, text in enumerate([*turns, _asked(question)])
    ]


def completion(shots: Sequence[Problem], question: str) -> str:
    examples = [f"{_asked(shot.question)} {shot.answer}" for shot in shots]
    return "\n\n".join([*examples, _asked(question)])
