import json
import re
from importlib import metadata

import pytest

from mxfp8_kernels import reference
from mxfp8_plugin.cli import doctor
from mxfp8_plugin.cli.main import main

ASK_SGLANG = doctor._ask_sglang


@pytest.fixture(autouse=True)
def active(monkeypatch):
    """Asking SGLang takes a quarter of a minute."""
    monkeypatch.setattr(doctor, "_ask_sglang", lambda: {"inactive": None})


def run(capsys, *arguments, status=0):
    assert main(["doctor", *arguments, "--json"]) == status
    return json.loads(capsys.readouterr().out)


def working(report):
    default = (c for c in report["backends"] if c["compute"] == report["default_compute"])
    return {choice["backend"]: choice["kernels"] for choice in default if choice["works"]}


FLASHINFER = "flashinfer_cutedsl flashinfer_cutlass flashinfer_trtllm flashinfer_trtllm_routed"


@pytest.mark.parametrize(
    ("arch", "compute", "backends"),
    [
        ("sm80", "weight-only", "auto triton marlin"),
        ("SM_89", "folded", "auto triton"),
        ("sm90a", "folded", "auto triton cutlass deep_gemm"),
        ("sm103", "exact", f"auto triton cutlass deep_gemm {FLASHINFER}"),
        ("sm121", "exact", "auto triton cutlass flashinfer_cutlass"),
        ("xpu", "weight-only", "auto triton marlin"),
    ],
)
def test_a_gpu_that_is_not_here(capsys, arch, compute, backends):
    report = run(capsys, "--arch", arch)
    assert (report["default_compute"], " ".join(working(report))) == (compute, backends)
    for choice in report["backends"]:
        assert "self_test" not in choice and ("reason" in choice) != choice["works"]
        assert choice["state"] != "run" or arch == "sm90a"
    assert main(["doctor", "--arch", arch]) == 0
    assert "needs the device" in capsys.readouterr().out


def test_nothing_serves_turing(capsys):
    assert (
        "does not run on an NVIDIA GPU (SM75)"
        in run(capsys, "--arch", "sm75", status=1)["faults"][0]
    )
    assert "no architecture; use sm80" in run(capsys, "--arch", "h100", status=1)["error"]


def test_the_device_that_is_here_is_tested_and_sglang_is_asked(capsys, monkeypatch):
    monkeypatch.setattr(doctor, "_ask_sglang", ASK_SGLANG)
    report = run(capsys, "--device", "cpu")
    assert [choice["self_test"] for choice in report["backends"]] == ["passed"] * 3
    assert report["plugin_active"] and report["versions"]["sglang"]
    rows = {row["name"]: row for row in report["sglang_contract"]}
    row = rows["sglang.srt.model_loader.loader:_initialize_model"]
    assert report["sglang_tested"] and row["patched"] and row["problem"] is None
    row["problem"] = "it is gone"
    text = doctor.render(report)
    assert re.search(r"no +core +patched +model_loader.loader:_initialize_model\(model_c", text)
    assert "core: it is gone" in text


def test_a_plugin_that_sglang_skips_is_a_fault(capsys, monkeypatch):
    monkeypatch.setattr(doctor, "_ask_sglang", ASK_SGLANG)
    monkeypatch.setenv("SGLANG_PLUGINS", "another")
    report = run(capsys, "--arch", "sm90", status=1)
    assert not report["plugin_active"] and "SGLANG_PLUGINS='another'" in report["faults"][0]


def test_wrong_results_are_faults(capsys, monkeypatch):
    matmul = reference.matmul
    monkeypatch.setattr(reference, "matmul", lambda *arguments: 1.02 * matmul(*arguments))
    report = run(capsys, "--device", "cpu", status=1)
    assert not working(report)
    assert "linear of 1 rows is off by 0.02" in report["faults"][0]
    assert report["faults"][-1] == "no backend works on CPU"


def test_the_version_is_the_installed_one(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"sglang-mxfp8 {metadata.version('sglang-mxfp8')}\n"
