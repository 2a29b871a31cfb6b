"""Say whether MXFP8 can be served here, with which backends, and test each of them."""

import argparse
import json
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from typing import Any

import torch

from mxfp8_kernels.host import (
    BACKENDS,
    COMPUTE_MODES,
    BuildError,
    Plan,
    default_compute,
    device,
    find_headers,
    find_nvcc,
    flag_values,
    resolve,
    self_check,
)
from mxfp8_plugin.cli import console

_PACKAGES = ("sglang-mxfp8", "sglang", "torch", "triton", "sgl-deep-gemm", "flashinfer-python")
_PROBE_SECONDS = 300
_PASSED = "passed"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group()
    console.add_device_flag(where)
    where.add_argument("--arch", help="answer for a GPU that is not here: sm80, sm100, xpu, ...")
    parser.add_argument("--dtype", choices=("bfloat16", "float16"), default="bfloat16")


def _versions() -> dict[str, str | None]:
    found: dict[str, str | None] = {"python": sys.version.split()[0]}
    for name in _PACKAGES:
        found[name] = next((d.version for d in metadata.distributions(name=name)), None)
    found |= {"CUDA of torch": torch.version.cuda, "nvcc": None, "CUTLASS": None}
    with suppress(BuildError):
        found["nvcc"] = find_nvcc()
    with suppress(BuildError):
        found["CUTLASS"] = str(find_headers())
    return found


def _ask_sglang() -> dict[str, Any]:
    """Runs integration/status.py in a process of its own, since loading plugins patches SGLang."""
    command = [sys.executable, "-P", "-m", "mxfp8_plugin.integration.status"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        return {"inactive": f"SGLang did not load its plugins within {_PROBE_SECONDS} s"}
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        return {"inactive": lines[-1]}
    status: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    return status


def _self_test(where: torch.device, plan: Plan, dtype: torch.dtype, errors: list[str]) -> str:
    try:
        for kind in BACKENDS[plan.backend].kinds:
            self_check.check(where, plan, kind, dtype)
    except self_check.WrongResult as error:
        errors.append(f"backend {plan.backend} is wrong in compute {plan.compute}: {error}")
        return f"wrong: {error}"
    except Exception as error:  # a compiler or driver may fail in any way, and the rest still count
        return f"cannot run: {' '.join(str(error).split())[:300] or type(error).__name__}"
    return _PASSED


def _choices(gpu: device.Device) -> list[dict[str, Any]]:
    default, choices = default_compute(gpu), []
    for compute in sorted(COMPUTE_MODES, key=default.__ne__):
        for backend in ("auto",) if gpu.kind == "cpu" else flag_values():
            plan = resolve(gpu, compute, backend)
            choice = {"compute": compute, "backend": backend, "works": isinstance(plan, Plan)}
            if isinstance(plan, Plan):
                run = self_check.has_been_run(gpu, plan.backend)
                choice |= {"kernels": plan.backend, "state": "run" if run else "not run"}
            else:
                choice |= {"state": "refused", "reason": plan}
            choices.append(choice)
    return choices


def run(args: argparse.Namespace) -> dict[str, Any]:
    where = None if args.arch is not None else console.chosen_device(args.device)
    gpu = device.imagine(args.arch) if where is None else device.describe(where)
    errors: list[str] = []
    try:
        default, choices = default_compute(gpu), _choices(gpu)
    except ValueError as error:
        default, choices = None, []
        errors.append(str(error))
    if where is not None:
        working = [choice for choice in choices if choice["works"]]
        plans = [Plan(choice["compute"], choice["kernels"]) for choice in working]
        dtype, distinct = getattr(torch, args.dtype), list(dict.fromkeys(plans))
        tests = {p: _self_test(where, p, dtype, errors) for p in console.steps("testing", distinct)}
        for choice, plan in zip(working, plans, strict=True):
            choice |= {"self_test": tests[plan], "works": tests[plan] == _PASSED}
    if choices and not any(choice["works"] for choice in choices):
        errors.append(f"no backend works on {gpu}")
    print("asking SGLang about its plugins", file=sys.stderr)
    status = _ask_sglang()
    if inactive := status["inactive"]:
        errors.append(f"the plugin is not active: {inactive}")
    return {
        "versions": _versions(),
        "plugin_active": inactive is None,
        "sglang_tested": status.get("tested", False),
        "sglang_contract": status.get("contract", []),
        "device": str(gpu),
        "default_compute": default,
        "backends": choices,
        "faults": errors,
    }


def _render_contract(rows: list[dict[str, Any]]) -> str:
    def cells(row: dict[str, Any]) -> tuple[str, ...]:
        signature = "" if row["signature"] is None else f"({row['signature']})"
        members = f" with {', '.join(row['members'])}" if row["members"] else ""
        name = row["name"].removeprefix("sglang.srt.") + signature + members
        use = "patched" if row["patched"] else "read"
        return "no" if row["problem"] else "yes", row["needed_for"], use, name

    table = console.table(("found", "needed for", "use", "SGLang name"), list(map(cells, rows)))
    failed = (row for row in rows if row["problem"] and row["needed_for"] != "used if present")
    reasons = (console.printable(f"{row['needed_for']}: {row['problem']}") for row in failed)
    return "\n".join([table, *reasons])


def render(result: dict[str, Any]) -> str:
    facts = [(name, version or "not found") for name, version in result["versions"].items()]
    facts += [("plugin", "active" if result["plugin_active"] else "not active")]
    facts += [
        ("SGLang tested by the project", "yes" if result["sglang_tested"] else "no"),
        ("device", result["device"]),
        ("default compute", result["default_compute"] or "none"),
    ]
    rows = [
        (
            *(choice["compute"], choice["backend"], choice.get("kernels", "-")),
            "yes" if choice["works"] else "no",
            {"run": "yes", "not run": "no"}.get(choice["state"], "-"),
            choice.get("reason") or f"self-test: {choice.get('self_test', 'needs the device')}",
        )
        for choice in result["backends"]
    ]
    header = ("compute", "backend", "kernels", "works", "run by the project", "")
    parts = [console.table(facts[0], facts[1:]), *([console.table(header, rows)] if rows else [])]
    if result["sglang_contract"]:
        parts.insert(0, _render_contract(result["sglang_contract"]))
    return "\n\n".join([*parts, *map(console.printable, result["faults"])])
