"""`mxfp8 tune` and `mxfp8 bench` on small cases. Nothing here judges a time."""

import json

import pytest

from mxfp8_evals.bench import baselines, kernels, problems
from mxfp8_kernels.core import device
from mxfp8_kernels.tiles import selection, tables
from mxfp8_plugin.cli.main import main
from support.targets import DEVICE

GPU = device.describe(DEVICE)
pytestmark = pytest.mark.skipif(GPU.sm != 90, reason="needs Hopper")


def run(capsys, *arguments, status=0):
    assert main([*map(str, arguments), "--json"]) == status
    return json.loads(capsys.readouterr().out)


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    monkeypatch.setattr("mxfp8_evals.common.timing.compile_in_parallel", lambda *_: None)
    yield
    selection.use_tables(None)


def test_tuned_tables_add_up_and_are_used(tmp_path, capsys, monkeypatch):
    sizes = {"hidden_size": 256, "num_attention_heads": 2, "intermediate_size": 512}
    (tmp_path / "config.json").write_text(json.dumps(sizes))
    run(capsys, "tune", tmp_path, "--out", tmp_path, "--rows", 8, 200)
    result = run(capsys, "tune", "--shape", "2048x1024", "--out", tmp_path, "--rows", 40)
    found = tables.read_folder(tmp_path)
    assert {*found["sm90_cuda.json"]} == {*found["sm90_layer.json"], "2048x1024"}
    assert {*found["sm90_layer.json"]} == {"768x256", "256x256", "1024x256", "256x512"}
    selection.use_tables(tmp_path)
    assert list(selection.choose_for_hopper(GPU, 40, 2048, 1024).tile) == result["cases"][0]["tile"]

    options = "--shape", "2048x1024", "--out", tmp_path, "--rows", 40, "--kernels", "weight-only"
    (case,) = run(capsys, "tune", *options)["cases"]
    selection.use_tables(tmp_path)
    assert list(selection.choose_for_hopper_w8a16(GPU, 40, 2048, 1024)) == case["tile"]

    monkeypatch.setattr("mxfp8_evals.tune.tile_search.ROWS", {"grouped": (2,)})
    monkeypatch.setattr(
        "mxfp8_evals.tune.tile_search.triton_candidates",
        lambda *_: [tables.Tile(16, 64, 128, 4, 2, True)],
    )
    (tmp_path / "config.json").write_text(
        json.dumps({**sizes, "num_experts": 8, "num_experts_per_tok": 2})
    )
    run(capsys, "tune", tmp_path, "--out", tmp_path, "--kernels", "grouped")
    assert {*tables.read_folder(tmp_path)["sm90_grouped.json"]} == {"1024x256", "256x512"}


def test_the_expert_suites_check_and_time_both_backends(capsys, monkeypatch):
    for name in ("grouped", "moe", "masked"):
        everyone, cases = kernels.SUITES[name]
        quick = {label: contender for label, contender in everyone.items() if not contender.module}
        monkeypatch.setitem(kernels.SUITES, name, (quick, cases))
    sizes = "--experts", 8, 2, 256, 128, "--rows", 1, 90
    result = run(capsys, "bench", "grouped", "moe", "masked", *sizes)
    for suite in result["suites"].values():
        assert all(sum("mxfp8" in name for name in c["figures"]) == 2 for c in suite["cases"])


def test_the_other_formats_suites_check_and_time_each_of_ours(capsys, monkeypatch):
    names = "groups", "weight-only", "formats"
    for name in names:
        everyone, cases = kernels.SUITES[name]
        quick = {label: contender for label, contender in everyone.items() if not contender.module}
        monkeypatch.setitem(kernels.SUITES, name, (quick, cases))
    sizes = "--experts", 8, 2, 256, 128, "--shape", "2048x1024", "--rows", 3
    for suite in run(capsys, "bench", *names, *sizes)["suites"].values():
        assert all([*case["figures"]] == suite["contenders"] for case in suite["cases"])


def test_doctor_finds_every_backend_right(capsys, monkeypatch):
    monkeypatch.setattr("mxfp8_plugin.cli.doctor._why_inactive", lambda: None)
    results = [choice.get("self_test") for choice in run(capsys, "doctor")["backends"]]
    assert set(results) == {None, "passed"}


def test_a_wrong_kernel_is_reported_and_not_timed(tmp_path, capsys, monkeypatch):
    dense = {name: baselines.DENSE[name] for name in ("bf16", "mxfp8")}
    dense["wrong"] = baselines.Contender(lambda w: dense["mxfp8"].make(1.02 * w), ours=True)
    monkeypatch.setitem(kernels.SUITES, "dense", (dense, problems.dense))
    arguments = "bench", "dense", "--shape", "2048x1024", "--rows", 3, "--out", tmp_path
    result = run(capsys, *arguments, status=1)
    assert {*result["suites"]["dense"]["cases"][0]["figures"]} == {"bf16", "mxfp8"}
    assert "wrong failed" in result["faults"][0]
    assert {path.name for path in tmp_path.iterdir()} == {"bench.json", "bench.txt", "dense.svg"}
