"""Compare two saved runs question by question, with McNemar's exact test."""

import argparse
from pathlib import Path
from typing import Any

from mxfp8_evals.accuracy import runs
from mxfp8_plugin.commands import console


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", type=Path, help="the baseline's file of answers")
    parser.add_argument("second", type=Path)


def run(args: argparse.Namespace) -> dict[str, Any]:
    from scipy.stats import binomtest  # slow to import

    (settings, first), (others, second) = runs.read(args.first), runs.read(args.second)
    pairs = [(answer, second[question]) for question, answer in first.items() if question in second]
    if not pairs:
        raise ValueError(f"{args.first} and {args.second} have no answered question in common")
    if odd := next((a for a, b in pairs if a.expected != b.expected), None):
        raise ValueError(f"the runs expect different numbers for {odd.question[:60]!r}")
    lost = [a.question for a, b in pairs if a.is_right and not b.is_right]
    gained = [a.question for a, b in pairs if b.is_right and not a.is_right]
    changed = len(lost) + len(gained)
    return {
        "questions": len(pairs),
        "unpaired": len(first) + len(second) - 2 * len(pairs),
        "accuracies": [sum(pair[i].is_right for pair in pairs) / len(pairs) for i in (0, 1)],
        "identical_texts": sum(a.text == b.text for a, b in pairs),
        "only_first_right": lost,
        "only_second_right": gained,
        "p_value": float(binomtest(len(lost), changed).pvalue) if changed else 1.0,
        "different_settings": sorted(key for key in settings if settings[key] != others.get(key)),
    }


def render(result: dict[str, Any]) -> str:
    (first, second), p = result["accuracies"], result["p_value"]
    lines = [
        f"{result['questions']} questions in both runs, {result['unpaired']} in one only",
        f"Accuracy {first:.1%}, then {second:.1%}; {result['identical_texts']} identical answers",
        f"Right in the first only: {len(result['only_first_right'])}. "
        f"In the second only: {len(result['only_second_right'])}",
        f"p = {p:.2g}: {'more than' if p < 0.05 else 'within'} the paired noise",
    ]
    if result["different_settings"]:
        lines.append(f"The runs differ in {', '.join(result['different_settings'])}")
    return "\n".join(map(console.printable, lines))
