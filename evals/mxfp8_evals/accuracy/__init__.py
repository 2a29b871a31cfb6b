"""Measure what MXFP8 costs a model in accuracy."""

import argparse
from typing import Any

from mxfp8_evals.accuracy import compare, drift, gap, gsm8k, table
from mxfp8_plugin.cli import console

_TASKS = {"gsm8k": gsm8k, "compare": compare, "drift": drift, "gap": gap, "table": table}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    console.add_subcommands(parser, "task", _TASKS)


def run(args: argparse.Namespace) -> dict[str, Any]:
    return {"task": args.task, **_TASKS[args.task].run(args)}


def render(result: dict[str, Any]) -> str:
    return str(_TASKS[result["task"]].render(result))
