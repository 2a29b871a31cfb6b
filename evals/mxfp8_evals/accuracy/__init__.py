"""Measure what MXFP8 costs a model in accuracy."""

import argparse
from typing import Any

from mxfp8_evals.accuracy import compare, drift, gsm8k, table

_TASKS = {"gsm8k": gsm8k, "compare": compare, "drift": drift, "table": table}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(dest="task", required=True)
    for name, task in _TASKS.items():
        subparser = subparsers.add_parser(
            name, help=task.__doc__, description=task.__doc__, allow_abbrev=False
        )
        task.add_arguments(subparser)
        subparser.add_argument(
            "--json",
            action="store_true",
            default=argparse.SUPPRESS,
            help="print the result as JSON",
        )


def run(args: argparse.Namespace) -> dict[str, Any]:
    return {"task": args.task, **_TASKS[args.task].run(args)}


def render(result: dict[str, Any]) -> str:
    return str(_TASKS[result["task"]].render(result))
