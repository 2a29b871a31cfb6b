"""Run by `mxfp8 doctor`: prints as JSON whether the plugin is active, and the contract's rows."""

import json
import os
from importlib import metadata
from typing import Any

from sglang.srt.layers.quantization import get_quantization_config
from sglang.srt.plugins import load_plugins

from mxfp8_plugin.activation import why_disabled
from mxfp8_plugin.integration.contract import check, tested
from mxfp8_plugin.integration.contract.table import TABLE


def why_inactive() -> str | None:
    if "mxfp8" not in metadata.entry_points(group="sglang.srt.plugins").names:
        return "sglang-mxfp8 is not installed in this environment"
    if disabled := why_disabled():
        return disabled
    load_plugins()
    config = get_quantization_config("mxfp8")
    if not config.__module__.startswith("mxfp8_plugin."):
        name = "SGLANG_PLATFORM" if os.environ.get("SGLANG_PLATFORM") else "SGLANG_PLUGINS"
        return f"SGLang skips it, with {name}={os.environ.get(name)!r}"
    reason: str | None = getattr(config, "mxfp8_refusal", None)
    return reason


def status() -> dict[str, Any]:
    rows = [
        {
            "name": row.name.removesuffix(":"),
            "needed_for": str(row.feature),
            "patched": row.patch is not None,
            "signature": row.signature,
            "members": row.members.split(),
            "problem": check.problem(row),
        }
        for row in TABLE.values()
    ]
    return {"inactive": why_inactive(), "tested": not tested.untested_version(), "contract": rows}


if __name__ == "__main__":
    print(json.dumps(status()))
