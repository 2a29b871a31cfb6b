"""Score any OpenAI-compatible server on GSM8K, saving each answer so that a run can resume."""

import argparse
import asyncio
import os
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Any

from mxfp8_evals.accuracy import endpoint, identity, problems, prompts, runs, scores
from mxfp8_evals.accuracy.client import Asking, Client, Reply, RequestFailed
from mxfp8_evals.accuracy.endpoint import Endpoint
from mxfp8_evals.accuracy.problems import Problem
from mxfp8_evals.accuracy.runs import Answer, Run
from mxfp8_plugin.cli import console

_MAX_FAILURES_IN_A_ROW = 20
_START_ANEW = "Give this run another --save"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--url", required=True, help="such as http://127.0.0.1:30000")
    add("--model", help="default: the first that the server lists")
    add("--api-key", help="default: $OPENAI_API_KEY, if --url is OpenAI or $OPENAI_BASE_URL")
    prompts.add_arguments(parser)
    add("--parallel", type=console.positive, default=64, help="requests at once (default: 64)")
    add("--timeout", type=console.positive, default=600, help="seconds an answer (default: 600)")
    add("--save", type=Path, help="the file of answers, resumed if it exists (default: a new one)")
    add("--same-server", action="store_true", help="vouch that this server gave the saved answers")


async def _ask_all(
    verb: str, client: Client, asking: Asking, questions: Sequence[str], parallel: int
) -> AsyncGenerator[tuple[str, Reply | RequestFailed]]:
    """Yields the replies as they arrive. Closing the generator cancels the remaining requests."""
    semaphore = asyncio.Semaphore(parallel)

    async def attempt(question: str) -> tuple[str, Reply | RequestFailed]:
        async with semaphore:
            try:
                return question, await client.answer(asking, question)
            except RequestFailed as failure:
                return question, failure

    tasks = [asyncio.create_task(attempt(question)) for question in questions]
    try:
        results = asyncio.as_completed(tasks)
        for _ in console.steps(verb, tasks):
            yield await next(results)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _confirm(
    args: argparse.Namespace, client: Client, asking: Asking, run: Run, server: dict[str, Any]
) -> None:
    """Refuses a server that cannot be shown to have given the saved answers."""
    if reason := identity.difference(run.server, server, vouched=True):
        raise ValueError(f"{run.path} holds another server's answers: {reason}. {_START_ANEW}")
    if args.same_server:
        return
    reason = identity.difference(run.server, server, vouched=False)
    questions = [a.question for a in identity.to_replay(run.server, server, run.saved.values())]
    if questions and not reason:
        replies = _ask_all("checking", client, asking, questions, args.parallel)
        async with aclosing(replies):
            async for question, reply in replies:
                if isinstance(reply, RequestFailed):
                    raise ValueError(f"cannot check {run.path} against this server: {reply}")
                if reply.text != run.saved[question].text:
                    reason = f"{question[:60]!r} now gets another answer"
                    break
    if reason:
        raise ValueError(
            f"{run.path} may hold another server's answers: {reason}. {_START_ANEW}, "
            "or pass --same-server if you know that its weights and flags are the same"
        )


async def _collect(
    client: Client, asking: Asking, pending: Sequence[Problem], parallel: int, run: Run
) -> list[str]:
    """Saves the answers, and returns the failures. Gives up on a server that has gone."""
    labels = {problem.question: problems.label(problem) for problem in pending}
    failures, in_a_row = [], 0
    async with aclosing(_ask_all("gsm8k", client, asking, list(labels), parallel)) as replies:
        async for question, reply in replies:
            if isinstance(reply, Reply):
                run.append(Answer(question, labels[question], *reply))
                in_a_row = 0
            else:
                failures.append(str(reply))
                if (in_a_row := in_a_row + 1) == _MAX_FAILURES_IN_A_ROW:
                    break
    return failures


def _result(run: Run, asked: Sequence[Problem], seconds: float) -> dict[str, Any]:
    known = run.saved | {answer.question: answer for answer in run.new}
    # Score against the current data set, whose labels may have been corrected since the answers
    # were saved.
    answers = [
        known[p.question]._replace(expected=problems.label(p)) for p in asked if p.question in known
    ]
    tokens = [answer.tokens for answer in run.new if answer.tokens is not None]
    has_rate = tokens and len(tokens) == len(run.new)
    return {
        "questions": len(asked),
        "answered": len(answers),
        "resumed": len(answers) - len(run.new),
        **scores.summary(answers),
        "seconds": seconds,
        "output_tokens_per_second": sum(tokens) / seconds if has_rate else None,
        "saved": str(run.path),
    }


async def _evaluate(
    args: argparse.Namespace, target: Endpoint, shots: list[Problem], asked: list[Problem]
) -> dict[str, Any]:
    path = args.save or Path(time.strftime(f"gsm8k-%Y%m%d-%H%M%S-{os.getpid()}.jsonl"))
    async with aclosing(Client(target, args.timeout)) as client:
        model = args.model or await client.first_model()
        asking = Asking(model, shots, args.prompt == "chat", args.max_tokens)
        server = await identity.identify(client, asking)
        with runs.resume(path, prompts.settings(args, model, shots), server) as run:
            await _confirm(args, client, asking, run, server)
            pending = [problem for problem in asked if problem.question not in run.saved]
            began = time.perf_counter()
            failures = await _collect(client, asking, pending, args.parallel, run)
            seconds = time.perf_counter() - began
            after = await identity.identify(client, asking) if run.new else server
            if reason := identity.difference(server, after, args.same_server):
                raise ValueError(
                    f"the server changed while it was asked: {reason}. The new answers are "
                    f"not scored, and were moved from {path} to {run.set_aside()}"
                )
    errors = list(dict.fromkeys(failures))[:5]
    return {"model": model, **_result(run, asked, seconds), "faults": errors}


def run(args: argparse.Namespace) -> dict[str, Any]:
    target = endpoint.choose(args.url, args.api_key)
    return asyncio.run(_evaluate(args, target, *prompts.choose(args)))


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
    lines += (f"FAILED, and not counted: {failure}" for failure in result["faults"])
    lines.append(f"{'Resume with --save' if result['faults'] else 'Saved in'} {result['saved']}")
    return "\n".join(map(console.printable, lines))
