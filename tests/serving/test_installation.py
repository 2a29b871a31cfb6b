"""The plugin as a user installs it, and when it cannot do its job."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import drift
from support.models import seeded_checkpoint
from support.server import refusal, serve

ROOT = Path(__file__).parents[2]
MXFP8 = ["--quantization", "mxfp8", "--skip-tokenizer-init"]
PROMPTS = [list(range(start, start + 200)) for start in (2, 300)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return seeded_checkpoint(tmp_path_factory.mktemp("model"), "dense")


def ahead_on_path(folder):
    return {"PYTHONPATH": os.pathsep.join([str(folder), *filter(None, [os.getenv("PYTHONPATH")])])}


def sabotaged(folder, code):
    """An environment in which every Python process runs `code` first."""
    (folder / "sitecustomize.py").write_text(code)
    return ahead_on_path(folder)


UNKNOWN_SGLANG = """
import sys, types
sys.modules["sglang._version"] = module = types.ModuleType("sglang._version")
module.__version__, module.__version_tuple__ = "9.9.9", (9, 9, 9)
"""
BROKEN_PLUGIN = "import sys; sys.modules['mxfp8_kernels'] = None"


def test_a_wheel_serves_outside_the_checkout(model, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    pip, offline = [sys.executable, "-m", "pip", "-q"], ["--no-deps", "--no-index"]
    build = ["wheel", *offline, "--no-build-isolation", "-w", tmp_path, source]
    subprocess.run([*pip, *build], check=True)
    subprocess.run([*pip, "install", *offline, "-t", site, *tmp_path.glob("*.whl")], check=True)
    shutil.rmtree(source)
    for root in (ROOT, ROOT / "kernels", ROOT / "configs", ROOT / "evals"):
        for file in (*root.glob("mxfp8_*/**/*.py"), *root.glob("mxfp8_*/*.json")):
            assert (site / file.relative_to(root)).is_file()
    with (site / "mxfp8_plugin" / "runtime" / "summary.py").open("a") as summary:
        summary.write("\n_plugin_version = lambda: 'of the wheel'\n")
    with serve(
        tmp_path, model, *MXFP8, env={**ahead_on_path(site), "MXFP8_COMPUTE": "folded"}
    ) as server:
        assert "version of the wheel" in server.summary
        kl, _ = drift.measure(model, server.generate(PROMPTS, top=512), "folded")
    assert kl.served == pytest.approx(kl.plain_torch, rel=0.15)


def test_an_unknown_sglang_stops_an_mxfp8_launch(model, tmp_path):
    log = refusal(tmp_path, model, *MXFP8, env=sabotaged(tmp_path, UNKNOWN_SGLANG))
    assert "SGLang 9.9.9" in log
    assert "install SGLang 0.5.23 or 1.0.1" in log


def test_a_broken_plugin_refuses_mxfp8_through_the_registry_and_nothing_else(tmp_path):
    """The route of sglang.Engine and of checkpoints, where the command line does not tell."""
    code = """
from sglang.srt.plugins import load_plugins
load_plugins()
from sglang.srt.layers.quantization import Fp8Config, get_quantization_config
assert get_quantization_config("fp8") is Fp8Config
ours = get_quantization_config("mxfp8")
assert issubclass(ours, Fp8Config)
print("others are fine")
ours(use_mxfp8=True, is_checkpoint_fp8_serialized=False)
"""
    env = {**os.environ, **sabotaged(tmp_path, BROKEN_PLUGIN)}
    result = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert "others are fine" in result.stdout
    assert "RuntimeError: the mxfp8 plugin could not load" in result.stderr.splitlines()[-1]


def test_a_launch_without_mxfp8_is_not_quantized(model, tmp_path):
    with serve(tmp_path, model, "--skip-tokenizer-init") as server:
        kl, _ = drift.measure(model, server.generate(PROMPTS, top=512), "folded")
    assert "mxfp8:" not in server.log
    assert kl.served < 0.1 * kl.plain_torch
