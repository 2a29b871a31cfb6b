"""Score any OpenAI-compatible server on GSM8K, saving each answer so that a run can resume."""

import argparse
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from mxfp8_evals.accuracy import problems, prompts, runs, scores
from mxfp8_evals.accuracy.client import Client, Reply, RequestFailed
from mxfp8_evals.accuracy.problems import Problem
from mxfp8_evals.accuracy.runs import Answer
from mxfp8_plugin.commands import console

_MOST_FAILURES_IN_A_ROW = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--url", required=True, help="such as http://127.0.0.1:30000")
    add("--model", help="default: the first that the server lists")
    add("--api-key", help="default: $OPENAI_API_KEY")
    prompts.add_arguments(parser)
    add("--parallel", type=console.positive, default=64, help="requests at once (default: 64)")
    add("--timeout", type=console.positive, default=600, help="seconds a request (default: 600)")
    add("--save", type=Path, help="the file of answers, resumed if it exists (default: a new one)")


def _ask_all(
    ask: Callable[[str], Reply], pending: Sequence[Problem], parallel: int
) -> Iterator[Answer | RequestFailed]:
    def attempt(problem: Problem) -> Answer | RequestFailed:
        try:
            return Answer(problem.question, problems.label(problem), *ask(problem.question))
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


def run(args: argparse.Namespace) -> dict[str, Any]:
    shots, asked = prompts.choose(args)
    path = args.save or Path(time.strftime(f"gsm8k-%Y%m%d-%H%M%S-{os.getpid()}.jsonl"))
    key = args.api_key or os.environ.get("OPENAI_API_KEY")
    with closing(Client(args.url, key, args.timeout)) as client:
        model = args.model or client.first_model()
        saved = runs.resume(path, prompts.settings(args, model, shots))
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
        **scores.summary(answers),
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
