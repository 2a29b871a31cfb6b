"""Compare two saved runs question by question, with McNemar's exact test."""

import argparse
from pathlib import Path
from typing import Any

from mxfp8_evals.accuracy import runs, scores
from mxfp8_plugin.cli import console


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", type=Path, help="the baseline's file of answers")
    parser.add_argument("second", type=Path)


def run(args: argparse.Namespace) -> dict[str, Any]:
    (settings, first), (others, second) = runs.read(args.first), runs.read(args.second)
    pairs = [(answer, second[question]) for question, answer in first.items() if question in second]
    if not pairs:
        raise ValueError(f"{args.first} and {args.second} have no answered question in common")
    if odd := next((a for a, b in pairs if a.expected != b.expected), None):
        raise ValueError(f"the runs expect different numbers for {odd.question[:60]!r}")
    keys = (settings.keys() | others.keys()) - {"server"}  # the servers are meant to differ
    return {
        "questions": len(pairs),
        "unpaired": len(first) + len(second) - 2 * len(pairs),
        "accuracies": [sum(pair[i].is_right for pair in pairs) / len(pairs) for i in (0, 1)],
        **scores.paired(pairs),
        "different_settings": sorted(key for key in keys if settings.get(key) != others.get(key)),
    }


def render(result: dict[str, Any]) -> str:
    first, second = result["accuracies"]
    lines = [
        f"{result['questions']} questions in both runs, {result['unpaired']} in one only",
        f"Accuracy {first:.1%}, then {second:.1%}; {result['identical_texts']} identical answers",
        f"Right in the first only: {len(result['only_first_right'])}. "
        f"In the second only: {len(result['only_second_right'])}",
        scores.verdict(result["p_value"]),
    ]
    if result["different_settings"]:
        lines.append(f"The runs differ in {', '.join(result['different_settings'])}")
    return "\n".join(map(console.printable, lines))
