"""A benchmark's figures, as JSON, text and plots."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from mxfp8_plugin.cli import console


@dataclass
class Case:
    group: str  # cases of one group share a panel of the plot
    size: str
    figures: dict[str, float] = field(default_factory=dict)  # by kernel or server
    floor: float | None = None


@dataclass
class Suite:
    unit: str
    higher_is_better: bool
    contenders: list[str]  # kernels or servers; speedups are relative to the first
    cases: list[Case] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    def speedup(self, case: Case, name: str) -> float | None:
        if name not in case.figures or self.contenders[0] not in case.figures:
            return None
        ratio = case.figures[name] / case.figures[self.contenders[0]]
        return ratio if self.higher_is_better else 1 / ratio

    def as_json(self) -> dict[str, Any]:
        """A kernel's mean and least speedups are given only if it ran every case."""
        speedups = {
            name: [ratio for case in self.cases if (ratio := self.speedup(case, name))]
            for name in self.contenders
        }
        whole = {name: s for name, s in speedups.items() if s and len(s) == len(self.cases)}
        fields = asdict(self)
        fields["faults"] = fields.pop("errors")  # the key that every command's JSON uses
        return {
            **fields,
            "mean_speedup": {n: round(statistics.geometric_mean(s), 3) for n, s in whole.items()},
            "least_speedup": {name: round(min(s), 3) for name, s in whole.items()},
        }


def _from_json(data: dict[str, Any]) -> Suite:
    cases = [Case(**case) for case in data["cases"]]
    ran = [name for name in data["contenders"] if any(name in case.figures for case in cases)]
    return Suite(
        data["unit"],
        data["higher_is_better"],
        data["contenders"][:1] + [n for n in ran if n != data["contenders"][0]],
        cases,
        data["notes"],
        data["faults"],
    )


def _table(name: str, data: dict[str, Any]) -> str:
    suite = _from_json(data)
    floors = any(case.floor for case in suite.cases)

    def cell(value: float | None) -> str:
        return "-" if value is None else f"{value:.1f}" if value < 1000 else f"{value:,.0f}"

    rows = [
        [case.group, case.size, *[cell(case.floor)] * floors]
        + [cell(case.figures.get(contender)) for contender in suite.contenders]
        for case in suite.cases
    ]
    for label, key in (("geometric mean", "mean_speedup"), ("least", "least_speedup")):
        ratios = [f"{data[key][c]:.2f}x" if c in data[key] else "-" for c in suite.contenders]
        rows.append([label, "", *[""] * floors, *ratios])
    table = console.table([name, suite.unit, *["floor"] * floors, *suite.contenders], rows)
    remarks = [*suite.notes, *(f"FAULT: {failure}" for failure in suite.errors)]
    return "\n".join([table, *map(console.printable, remarks)])


def render(result: dict[str, Any]) -> str:
    head = f"{result['device']}, torch {result['torch']}, Triton {result['triton']}"
    return "\n\n".join([head, *(_table(name, data) for name, data in result["suites"].items())])


def plot(path: Path, data: dict[str, Any], device: str) -> None:
    import matplotlib  # slow to import, and no other command needs it
    from matplotlib.figure import Figure

    suite = _from_json(data)
    groups = list(dict.fromkeys(case.group for case in suite.cases))
    others = suite.contenders[1:]
    style: Any = {"svg.fonttype": "none", "svg.hashsalt": "mxfp8", "text.parse_math": False}
    with matplotlib.rc_context(style):
        figure = Figure(figsize=(max(7, 2.6 * len(groups)), 3.8), layout="constrained")
        panels = figure.subplots(1, len(groups), sharey=True, squeeze=False)[0]
        for panel, group in zip(panels, groups, strict=True):
            cases = [case for case in suite.cases if case.group == group]
            for index, name in enumerate(others):
                ratios = [suite.speedup(case, name) or float("nan") for case in cases]
                if suite.higher_is_better:  # the cases are loads, which have no order
                    width = 0.8 / len(others)
                    places = [i - 0.4 + (index + 0.5) * width for i in range(len(cases))]
                    panel.bar_label(panel.bar(places, ratios, width, label=name), fmt="%.2f")
                else:
                    panel.plot(ratios, marker="o", markersize=3, label=name)
            panel.set_xticks(range(len(cases)), [case.size for case in cases])
            panel.axhline(1, color="gray", linewidth=1)
            panel.set_title(group)
            panel.margins(y=0.1)  # room for the bars' labels
        panels[0].set_ylabel(f"speed over {suite.contenders[0]}")
        panels[0].set_ylim(bottom=0)
        figure.suptitle(device)
        if others:
            figure.legend(
                *panels[0].get_legend_handles_labels(),
                loc="outside lower center",
                ncols=min(len(others), 2 + len(groups)),
            )
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def write(folder: Path, result: dict[str, Any]) -> None:
    (folder / "bench.json").write_text(json.dumps(result, indent=1) + "\n")
    (folder / "bench.txt").write_text(render(result) + "\n")
    for name, data in result["suites"].items():
        plot(folder / f"{name}.svg", data, result["device"])
