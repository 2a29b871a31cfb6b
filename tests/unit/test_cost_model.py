"""The cost model's files and its fit. The timings are made up from known constants."""

import json
import random
from dataclasses import replace

import pytest
import torch

from mxfp8_evals.tune import fit, tile_search
from mxfp8_kernels.core.device import Device
from mxfp8_kernels.tiles import hopper_dense, selection, tables
from mxfp8_kernels.tiles.cost_model import CostModel, best_tile, limits, predicted_microseconds
from mxfp8_kernels.tiles.hopper_dense import HopperTile, W8A16Tile
from mxfp8_plugin.cli.main import main
from mxfp8_plugin.runtime.settings import read_settings

H100 = Device("cuda", "NVIDIA H100 80GB HBM3", 90, 132, 227 * 1024)
H200 = replace(H100, name="NVIDIA H200")
H200_FILE = "sm90_cost_nvidia-h200.json"
SHIPPED = tables.cost_model_for(H100)
# A GPU on which the H100's constants choose badly.
OTHER = SHIPPED._replace(
    dram_us_per_byte=2.4e-7,
    l2_token_ps_per_byte=0.2,
    split_us_per_cta=1.5,
    multicast_tokens_us=0.2,
    w8a16_loop_us=0.4,
    usable_sms_cluster_4=0.73,
)


@pytest.fixture(autouse=True)
def shipped_constants_afterwards():
    yield
    selection.use_tables(None)


def made_up_time(model, rng, tile, rows, n, k):
    """With 1% noise, a few disturbed timings, and a quantizer that the model does not know."""
    quantizer = 0 if tile.w8a16 else 1.5 + 1e-6 * rows * k
    noise = rng.gauss(1, 0.01) * (1.5 if rng.random() < 0.01 else 1)
    return (predicted_microseconds(model, H200, tile, rows, n, k) + quantizer) * noise


def made_up_cases(model, shapes, most_tiles=None):
    rng, cases = random.Random(0), []
    for index, (n, k) in enumerate(shapes):
        for rows in fit.ROWS[index % len(fit.ROWS)]:
            for kind in (HopperTile, W8A16Tile):
                tiles = list(hopper_dense.candidates(H200, rows, n, k, False, kind))
                if most_tiles is not None:
                    tiles = rng.sample(tiles, min(most_tiles, len(tiles)))
                times = {tile: made_up_time(model, rng, tile, rows, n, k) for tile in tiles}
                cases.append(fit.Case(rows, n, k, times))
    return cases


def test_a_users_constants_apply_to_their_gpu_alone(tmp_path):
    def choices(gpu):
        return [
            selection.choose_for_hopper(gpu, 16, 1024, 4096).tile,
            selection.choose_for_hopper_w8a16(gpu, 16, 1024, 4096),
        ]

    shipped = choices(H100)
    assert choices(H200) == shipped
    tables.write_cost_model(tmp_path / H200_FILE, OTHER, {})
    selection.use_tables(read_settings({"MXFP8_TILES": str(tmp_path)}).tiles)
    own = [best_tile(OTHER, H200, 16, 1024, 4096, False, kind) for kind in (HopperTile, W8A16Tile)]
    assert choices(H200) == own != shipped == choices(H100)
    selection.use_tables(None)
    assert choices(H200) == shipped


def with_constants(**changes):
    return json.dumps({"format": 1, "constants": SHIPPED._asdict() | changes})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "Expecting"),
        ("[]", "it has no constants"),
        ('{"format": 2, "constants": {}}', "format is 2"),
        ('{"format": 1, "constants": {"wave_us": 1}}', "it lacks usable_sms_cluster_3"),
        (with_constants(wave=1), "'wave' is not one of the constants"),
        (with_constants(wave_us="1"), "wave_us must be a number"),
        (with_constants(wave_us=True), "wave_us must be a number"),
        (with_constants(wave_us=-1), "wave_us must be a number"),
        (with_constants(wave_us=float("nan")), "wave_us must be a number"),
        (with_constants(stage_power=1000), "stage_power must be a number from 1 to 8"),
        (with_constants(usable_sms_cluster_4=0), "usable_sms_cluster_4 must be a number"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / H200_FILE).write_text(text)
    with pytest.raises(ValueError, match=f"MXFP8_TILES: .*{H200_FILE} .*{message}"):
        read_settings({"MXFP8_TILES": str(tmp_path)})


def test_constants_at_their_limits_still_choose_a_tile():
    rng, ranges = random.Random(0), [limits(name) for name in CostModel._fields]
    for values in [*zip(*ranges, strict=True), *(map(rng.choice, ranges) for _ in range(10))]:
        model = CostModel(*values)
        for rows, n, k in (1, 16, 32), (1 << 17, 1 << 18, 1 << 16):
            assert best_tile(model, H100, rows, n, k, False, HopperTile).fits(k)


def test_the_fit_recovers_another_gpus_constants():
    fitted = fit.fit(SHIPPED, H200, made_up_cases(OTHER, fit.FITTED_SHAPES, most_tiles=20))
    held_out = made_up_cases(OTHER, fit.HELD_OUT_SHAPES)
    before, after = (fit.regret(model, H200, held_out)["mean"] for model in (SHIPPED, fitted))
    assert after < 0.015 and before > 0.05
    assert int(132 * fitted.usable_sms_cluster_4) == 96
    for name in ("l2_token_ps_per_byte", "split_us_per_cta", "w8a16_loop_us"):
        assert getattr(fitted, name) == pytest.approx(getattr(OTHER, name), rel=0.15), name


def test_regret_is_the_chosen_tiles_time_over_the_fastest():
    chosen = best_tile(SHIPPED, H100, 8, 4096, 4096, False, HopperTile)
    times = dict.fromkeys(hopper_dense.candidates(H100, 8, 4096, 4096, False), 10.0)
    cases = [fit.Case(8, 4096, 4096, times | {chosen: us}) for us in (9.0, 14.4)]
    assert fit.regret(SHIPPED, H100, cases) == pytest.approx({"mean": 0.2, "worst": 0.44})


@pytest.fixture
def made_up_gpu(monkeypatch):
    """Replaces the launches and the timer under the tuner's search, which runs as it is."""
    rng, launches = random.Random(0), []

    def launch(x, weight, *rest):
        launches.append((rest[-1], len(x[0]), *weight))
        return torch.ones(1, 16)

    def microseconds(calls, replays=5):
        calls[0]()
        is_ours = isinstance(launches[-1][0], HopperTile)
        return made_up_time(OTHER, rng, *launches[-1]) if is_ours else 1e6

    def weights(copies, n, k, w8a16):
        return [(n, k)]

    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("mxfp8_kernels.core.device.describe", lambda _: H200)
    monkeypatch.setattr("mxfp8_evals.tune.has_cuda_kernels", lambda _: True)
    monkeypatch.setattr("mxfp8_evals.common.timing.microseconds", microseconds)
    monkeypatch.setattr(tile_search, "microseconds", microseconds)
    monkeypatch.setattr(tile_search, "random", lambda *shape: torch.empty(shape, device="meta"))
    monkeypatch.setattr(tile_search, "random_weights", weights)
    monkeypatch.setattr(tile_search, "quantize_rows", lambda x: (x, None))
    monkeypatch.setattr(tile_search, "cublas_gemm", launch)
    monkeypatch.setattr(tile_search.cuda, "dense_gemm", launch)


def test_the_command_measures_fits_and_writes(tmp_path, capsys, monkeypatch, made_up_gpu):
    monkeypatch.setattr(fit, "FITTED_SHAPES", [(2560, 4096)])  # which has a shipped table
    monkeypatch.setattr(fit, "HELD_OUT_SHAPES", [(1536, 4096)])
    monkeypatch.setattr(fit, "ROWS", [(8, 32)])
    assert main(["tune", "--fit", "--out", str(tmp_path / "new"), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["cost_model"] == str(tmp_path / "new" / H200_FILE)
    selection.use_tables(tmp_path / "new")
    assert tables.cost_model_for(H200)._asdict() == result["constants"]["after"]
    regret = result["regret"]["held_out"]
    assert regret["after"]["mean"] < regret["before"]["mean"]
    assert f"MXFP8_TILES={tmp_path / 'new'}" in fit.render(result)
    regret["after"] = regret["before"]
    assert "no better tiles" in fit.render(result)


def test_the_command_refuses_other_architectures(tmp_path, capsys, monkeypatch, made_up_gpu):
    monkeypatch.setattr("mxfp8_kernels.core.device.describe", lambda _: replace(H200, sm=120))
    assert main(["tune", "--fit", "--out", str(tmp_path / "new")]) == 1
    assert "needs a Hopper GPU" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_gpu_without_constants_gets_its_own_bandwidth():
    def microseconds(gpu):
        tile = selection.choose_for_hopper(H100, 8, 65536, 8192).tile
        return predicted_microseconds(tables.cost_model_for(gpu), gpu, tile, 8, 65536, 8192)

    slow = replace(H100, name="NVIDIA H100 PCIe", bandwidth=2 * 10**12)
    assert microseconds(slow) / microseconds(H100) == pytest.approx(3.35 / 2, rel=0.1)
    assert microseconds(replace(H200, bandwidth=48 * 10**11)) < 0.85 * microseconds(H100)
