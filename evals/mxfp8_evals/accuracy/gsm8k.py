"""Score any OpenAI-compatible server on GSM8K, saving each answer so that a run can resume."""

import argparse
import hashlib
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from mxfp8_evals.accuracy import problems, runs
from mxfp8_evals.accuracy.client import Client, Reply, RequestFailed
from mxfp8_evals.accuracy.problems import Problem
from mxfp8_evals.accuracy.runs import Answer
from mxfp8_plugin.commands import console

_MOST_FAILURES_IN_A_ROW = 20


def _count(text: str) -> int:
    return 0 if text == "0" else console.positive(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--url", required=True, help="such as http://127.0.0.1:30000")
    add("--model", help="default: the first that the server lists")
    add("--api-key", help="default: $OPENAI_API_KEY")
    add("--prompt", choices=["chat", "completion"], default="chat", help="default: chat")
    add("--num-shots", type=_count, default=8, help="default: 8")
    add("--num-questions", type=console.positive, help="the first so many (default: all)")
    add("--max-tokens", type=console.positive, default=512, help="default: 512")
    add("--parallel", type=console.positive, default=64, help="requests at once (default: 64)")
    add("--timeout", type=console.positive, default=600, help="seconds a request (default: 600)")
    add("--save", type=Path, help="the file of answers, resumed if it exists (default: a new one)")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--platinum", action="store_true", help="GSM8K-Platinum's questions")
    source.add_argument("--data", type=Path, help="a folder with train.jsonl and test.jsonl")


def _ask_all(
    ask: Callable[[str], Reply], pending: Sequence[Problem], parallel: int
) -> Iterator[Answer | RequestFailed]:
    def attempt(problem: Problem) -> Answer | RequestFailed:
        try:
            expected = f"{problems.final_number(problem.answer):f}"
            return Answer(problem.question, expected, *ask(problem.question))
        except RequestFailed as failure:
            return failure

    # Unlike an executor's, these threads do not hold up an interrupted command.
    with ThreadPool(max(1, min(parallel, len(pending)))) as pool:
        results = pool.imap_unordered(attempt, pending)
        for _ in console.steps("gsm8k", pending):
            yield next(results)


def _collect(
    results: Iterator[Answer | RequestFailed], path: Path
) -> tuple[list[Answer], list[str]]:
    """Gives up on a server that has gone."""
    answers, failures, in_a_row = [], [], 0
    for result in results:
        if isinstance(result, Answer):
            runs.append(path, result)
            answers.append(result)
            in_a_row = 0
        else:
            failures.append(str(result))
            if (in_a_row := in_a_row + 1) == _MOST_FAILURES_IN_A_ROW:
                break
    return answers, failures


def _scores(answers: Sequence[Answer]) -> dict[str, Any]:
    from scipy.stats import binomtest  # slow to import

    if not answers:
        return {"accuracy": None}
    right, count = sum(answer.is_right for answer in answers), len(answers)
    return {
        "accuracy": right / count,
        "interval": list(map(float, binomtest(right, count).proportion_ci(method="wilson"))),
        "invalid": sum(not answer.is_valid for answer in answers) / count,
        "cut_short": sum(answer.cut_short for answer in answers) / count,
        "median_latency_seconds": statistics.median(answer.seconds for answer in answers),
    }


def run(args: argparse.Namespace) -> dict[str, Any]:
    shots = problems.read("train", args.data, False)[: args.num_shots] if args.num_shots else []
    if len(shots) < args.num_shots:
        raise ValueError(f"--num-shots is {args.num_shots}, but there are {len(shots)} examples")
    asked = problems.read("test", args.data, args.platinum)[: args.num_questions]
    if not asked:
        raise ValueError("the test set holds no questions")
    if len({problem.question for problem in asked}) < len(asked):
        raise ValueError("the test set holds a question twice")
    path = args.save or Path(time.strftime(f"gsm8k-%Y%m%d-%H%M%S-{os.getpid()}.jsonl"))
    key = args.api_key or os.environ.get("OPENAI_API_KEY")
    with closing(Client(args.url, key, args.timeout)) as client:
        model = args.model or client.first_model()
        settings = {
            name: vars(args)[name] for name in ("prompt", "num_shots", "max_tokens", "platinum")
        }
        settings |= {"model": model, "examples": hashlib.sha256(repr(shots).encode()).hexdigest()}
        saved = runs.resume(path, settings)
        pending = [problem for problem in asked if problem.question not in saved]
        ask = partial(
            client.answer, model, shots, chat=args.prompt == "chat", max_tokens=args.max_tokens
        )
        began = time.perf_counter()
        new, failures = _collect(_ask_all(ask, pending, args.parallel), path)
        seconds = time.perf_counter() - began
    saved |= {answer.question: answer for answer in new}
    # Against today's data, whose labels may have been corrected since.
    answers = [saved[p.question]._replace(expected=p.answer) for p in asked if p.question in saved]
    tokens = [answer.tokens for answer in new if answer.tokens is not None]
    return {
        "model": model,
        "questions": len(asked),
        "answered": len(answers),
        "resumed": len(answers) - len(new),
        **_scores(answers),
        "seconds": seconds,
        "output_tokens_per_second": sum(tokens) / seconds
        if new and len(tokens) == len(new)
        else None,
        "saved": str(path),
        "faults": list(dict.fromkeys(failures))[:5],
    }


def render(result: dict[str, Any]) -> str:
    lines = [f"{result['model']}: {result['answered']} of {result['questions']} questions answered"]
    if result["accuracy"] is not None:
        low, high = result["interval"]
        lines += [
            f"Accuracy {result['accuracy']:.1%} (95% interval {low:.1%} to {high:.1%})",
            f"Without a number {result['invalid']:.1%}; cut short {result['cut_short']:.1%}",
            f"Median latency {result['median_latency_seconds']:.2f} s",
        ]
    if (rate := result["output_tokens_per_second"]) is not None:
        lines.append(f"{rate:,.1f} output tokens a second, over {result['seconds']:.1f} s")
    lines += (f"FAILED, and not counted: {fault}" for fault in result["faults"])
    lines.append(f"{'Resume with --save' if result['faults'] else 'Saved in'} {result['saved']}")
    return "\n".join(map(console.printable, lines))
