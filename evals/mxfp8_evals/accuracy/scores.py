"""The statistics of one run, and of two runs on the same questions."""

import statistics
from collections.abc import Sequence
from typing import Any

from mxfp8_evals.accuracy.runs import Answer


def summary(answers: Sequence[Answer]) -> dict[str, Any]:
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


def paired(pairs: Sequence[tuple[Answer, Answer]]) -> dict[str, Any]:
    """Compares two runs' answers to the same questions, with McNemar's exact test."""
    from scipy.stats import binomtest

    lost = [a.question for a, b in pairs if a.is_right and not b.is_right]
    gained = [a.question for a, b in pairs if b.is_right and not a.is_right]
    changed = len(lost) + len(gained)
    return {
        "identical_texts": sum(a.text == b.text for a, b in pairs),
        "only_first_right": lost,
        "only_second_right": gained,
        "p_value": float(binomtest(len(lost), changed).pvalue) if changed else 1.0,
    }


def verdict(p_value: float) -> str:
    return f"p = {p_value:.2g}: {'more than' if p_value < 0.05 else 'within'} the paired noise"
