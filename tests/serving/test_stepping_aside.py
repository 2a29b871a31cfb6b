"""Where the plugin is off, SGLang must behave as if it were not installed."""

import json
import os
import subprocess
import sys

import pytest

from mxfp8_plugin.activation import why_disabled

# Prints the resolved flags, the class behind "mxfp8", and the plugin's modules that were imported.
LAUNCH = """
import json, os, subprocess, sys
from importlib import metadata

if os.environ.get("UNINSTALLED"):
    listed = metadata.Distribution.entry_points.fget
    metadata.Distribution.entry_points = property(
        lambda package: [each for each in listed(package) if "mxfp8_plugin" not in each.value]
    )

import torch
from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.layers.quantization import get_quantization_config
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs

arguments = ServerArgs(model_path=sys.argv[1], quantization="mxfp8", device="cpu", random_seed=0)
torch.version.hip = os.environ.get("HIP") or None  # earlier, SGLang would import AMD's libraries
arguments.resolve_once()
load_plugins()
if os.environ.get("MXFP8_DISABLE") and not os.environ.get("UNINSTALLED"):  # a worker is silent
    subprocess.run([sys.executable, "-c", "import mxfp8_plugin.register as r; r.register()"])
view = resolving_view(arguments)
flags = {name: repr(getattr(view, name)) for name in ServerArgs.__struct_fields__}
modules = sorted(name for name in sys.modules if name.startswith("mxfp8_kernels"))
print(json.dumps([flags, repr(get_quantization_config("mxfp8")), modules]))
"""


def launched(model, **variables):
    command, env = [sys.executable, "-c", LAUNCH, model], {**os.environ, **variables}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1]), result.stderr


@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        pytest.param({"MXFP8_DISABLE": "1"}, "MXFP8_DISABLE=1 is set", marks=pytest.mark.slow),
        ({"HIP": "7.0.0"}, "it has no kernels for AMD GPUs"),
    ],
    ids=["disabled", "rocm"],
)
def test_flags_and_method_are_those_without_the_plugin(model, variables, reason):
    (got, log), (want, plain_log) = (launched(model, UNINSTALLED=u, **variables) for u in ("", "1"))
    assert got == want and "Fp8Config" in got[1]
    assert log.count(f"The mxfp8 plugin is off, because {reason}") == 1
    assert "mxfp8 plugin" not in plain_log


def test_the_setting_takes_zero_or_one(monkeypatch):
    for value, reason in [("", None), ("0", None), ("1", "MXFP8_DISABLE=1 is set")]:
        monkeypatch.setenv("MXFP8_DISABLE", value)
        assert why_disabled() == reason
    monkeypatch.setenv("MXFP8_DISABLE", "true")
    with pytest.raises(ValueError, match="MXFP8_DISABLE='true' is unknown; use 0 or 1"):
        why_disabled()
