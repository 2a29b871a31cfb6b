"""The plugin as a user installs it, beside SGLangs that the project has not seen."""

import json
import os
import subprocess
import sys

import pytest

from support import dialects, drift
from support.fork import ahead_on_path, fork
from support.models import seeded_checkpoint
from support.server import refusal, serve
from support.wheel import ROOT, install_wheel

MXFP8 = ["--quantization", "mxfp8", "--skip-tokenizer-init"]
PROMPTS = [list(range(start, start + 200)) for start in (2, 300)]
FOLDED = {"MXFP8_COMPUTE": "folded"}
NEW_PARAMETER = {
    "srt/model_loader/loader.py": (
        '\n) -> nn.Module:\n    """Initialize a model',
        '\n    added=None,\n) -> nn.Module:\n    """Initialize a model',
    )
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return seeded_checkpoint(tmp_path_factory.mktemp("model"), "dense")


def test_a_wheel_serves_outside_the_checkout_on_a_later_sglang(model, tmp_path):
    site = install_wheel(tmp_path)
    for root in (ROOT, ROOT / "kernels", ROOT / "configs", ROOT / "evals"):
        for file in (*root.glob("mxfp8_*/**/*.py"), *root.glob("mxfp8_*/**/*.json")):
            assert (site / file.relative_to(root)).is_file()
    with (site / "mxfp8_plugin" / "version.py").open("a") as module:
        module.write("\nversion = lambda: 'of the wheel'\n")
    env = {**ahead_on_path(site, fork(tmp_path / "later", "1.0.2")), **FOLDED}
    with serve(tmp_path, model, *MXFP8, env=env) as server:
        assert "version of the wheel" in server.summary
        kl, _ = drift.measure(model, server.generate(PROMPTS, top=512), "folded")
    assert kl.served == pytest.approx(kl.plain_torch, rel=0.15)
    assert server.summary.endswith("quantizers fused")
    assert server.log.count("has not been tested on SGLang 1.0.2") == 1


def test_a_fork_that_reads_a_norms_output_is_served_without_that_fusion(model, tmp_path):
    reads = {"srt/models/qwen3.py": ("qkv_proj(hidden_states)", "qkv_proj(hidden_states * 1)")}
    env = {**ahead_on_path(fork(tmp_path / "fork", "0.5.24.dev3", reads)), **FOLDED}
    with serve(tmp_path, model, *MXFP8, env=env) as server:
        kl, _ = drift.measure(model, server.generate(PROMPTS, top=512), "folded")
    assert kl.served == pytest.approx(kl.plain_torch, rel=0.15)
    assert server.summary.endswith("except RoPE and the KV store, the norm before attention")
    assert server.log.count("has not been tested on SGLang 0.5.24.dev3") == 1


def test_a_changed_signature_stops_the_launch_and_is_named(model, tmp_path):
    env = ahead_on_path(fork(tmp_path / "fork", "1.0.2", NEW_PARAMETER))
    log = refusal(tmp_path, model, *MXFP8, env=env)
    assert "_initialize_model takes (model_config, load_config, quant_config, added)" in log


# The route of `sglang.Engine`, and of checkpoints that need no flag on the command line.
OPEN_EACH = """
import json, sys
from sglang.srt.plugins import load_plugins
load_plugins()
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.quantization import Fp8Config, get_quantization_config
assert get_quantization_config("fp8") is Fp8Config

def error(path, quantization):
    try:
        ModelConfig(path, quantization=quantization)
    except (RuntimeError, ValueError) as error:
        return str(error)

print(json.dumps([error(*launch) for launch in json.loads(sys.argv[1])]))
"""


@pytest.mark.parametrize("cause", ["_initialize_model takes", "mxfp8_kernels"])
def test_when_the_plugin_refuses_no_dialect_reaches_sglangs_own_code(model, tmp_path, cause):
    if cause == "mxfp8_kernels":
        (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules[{cause!r}] = None")
    else:
        fork(tmp_path, "1.0.2", NEW_PARAMETER)
    examples = {name: each for name, each in dialects.EXAMPLES.items() if not each.needs_flag}
    for name, example in examples.items():
        dialects.write(model, tmp_path / name, example)
    folders = [tmp_path / name for name in examples]
    folders += [dialects.PRODUCED / name for name in dialects.PRODUCERS]
    launches = [(model, None), (model, "mxfp8"), *((folder, None) for folder in folders)]
    command = [sys.executable, "-c", OPEN_EACH, json.dumps(launches, default=str)]
    env = {**os.environ, **ahead_on_path(tmp_path)}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    plain, *errors = json.loads(result.stdout.splitlines()[-1])
    assert plain is None
    for launch, error in zip(launches[1:], errors, strict=True):
        # SGLang has no method for these two, so its own refusal comes first.
        is_unknown = launch[0].name in ("mlx", "torchao")
        assert ("Unknown quantization" if is_unknown else cause) in str(error), launch


def test_a_launch_without_mxfp8_is_not_quantized(model, tmp_path):
    with serve(tmp_path, model, "--skip-tokenizer-init") as server:
        kl, _ = drift.measure(model, server.generate(PROMPTS, top=512), "folded")
    assert "mxfp8:" not in server.log
    assert kl.served < 0.1 * kl.plain_torch
