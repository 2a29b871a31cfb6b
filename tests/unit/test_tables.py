"""Tables of tiles, the choice among them, and what `mxfp8 tune` and `bench` do without a GPU."""

import json
import random
import xml.dom.minidom

import pytest
import torch

from mxfp8_evals.bench import report
from mxfp8_evals.common import models
from mxfp8_kernels.core.device import Device
from mxfp8_kernels.formats import MAX_FAST_ACCUMULATION
from mxfp8_kernels.ops.moe import worth_sorting
from mxfp8_kernels.tiles import hopper_grouped, selection, tables
from mxfp8_kernels.tiles.hopper_dense import HopperTile
from mxfp8_plugin.cli.main import main
from mxfp8_plugin.runtime.settings import read_settings

H100 = Device("cuda", "H100", 90, 132, 227 * 1024)
H200 = Device("cuda", "NVIDIA H200", 90, 132, 227 * 1024, 48 * 10**11)
NARROW, TOKENS_AS_A = [1, 8, 0, 5, 1, 1, 1, 1, 1, 0], [2, 96, 1, 5, 1, 1, 1, 1, 1, 0]


def write(folder, op, entries, shape="6144x2560", **top):
    entries = [{"rows": r, "tile": tile, "library_is_faster": False} for r, tile in entries]
    content = {"format": 1, "shapes": {shape: entries}, **top}
    (folder / f"sm90_{op}.json").write_text(json.dumps(content))


@pytest.fixture(autouse=True)
def shipped_tables_afterwards():
    yield
    selection.use_tables(None)


def test_a_users_table_comes_before_the_shipped_one(tmp_path):
    shipped = selection.choose_for_hopper(H100, 8, 2560, 4096)
    write(tmp_path, "cuda", [(1000, TOKENS_AS_A), (8, NARROW)])
    write(tmp_path, "dense", [(8, [32, 64, 128, 4, 2, True])])
    selection.use_tables(tmp_path)

    def tile(rows, **options):
        return list(selection.choose_for_hopper(H100, rows, 6144, 2560, **options).tile)

    assert (tile(3), tile(900)) == (NARROW, TOKENS_AS_A)
    assert tile(3, in_layer=True) == NARROW
    assert TOKENS_AS_A not in (tile(100), tile(1001), tile(900, gated=True))
    assert selection.choose(H100, "dense", "folded", 99, 6144, 2560).tile.stages == 2
    assert selection.choose_for_hopper(H100, 8, 2560, 4096) == shipped


def test_a_written_table_reads_back(tmp_path):
    for op in ("dense", "grouped", "cuda", "layer"):
        path = tmp_path / tables.file_name(90, op)
        tables.write(path, tables.shipped(90, op), {"device": 'a "name"'})
        assert tables.read(path) == tables.shipped(90, op) != {}


@pytest.mark.parametrize(
    ("op", "entries", "options", "message"),
    [
        ("cuda", [(8, NARROW)], {"format": 2}, "format is 2"),
        ("cuda", [(8, NARROW)], {"shape": "big"}, "should be NxK"),
        ("cuda", [("8", NARROW)], {}, "an entry needs"),
        ("cuda", [(8, NARROW[1:])], {}, "no kernel can run"),
        ("cuda", [(8, [1, 8, 0, 30, *NARROW[4:]])], {}, "no kernel can run"),
        ("layer", [(8, [3, 192, 0, 3, *NARROW[4:]])], {"shape": "64x8192"}, "no kernel can run"),
        ("dense", [(8, [16, 64, 384, 4, 3, True])], {}, "no kernel can run"),
    ],
)
def test_a_bad_table_is_named(tmp_path, op, entries, options, message):
    write(tmp_path, op, entries, **options)
    with pytest.raises(ValueError, match=f"MXFP8_TILES: .*sm90_{op}.json .*{message}"):
        read_settings({"MXFP8_TILES": str(tmp_path)})


def test_other_bad_settings(tmp_path):
    with pytest.raises(ValueError, match="holds no table"):
        read_settings({"MXFP8_TILES": str(tmp_path / "nowhere")})
    with pytest.raises(ValueError, match="MXFP8_FUSE='maybe'"):
        read_settings({"MXFP8_FUSE": "maybe"})


@pytest.mark.parametrize("sm_count", [16, 78, 114, 132])
def test_every_shape_gets_a_tile_that_can_run(sm_count):
    gpu, rng = Device("cuda", "a Hopper", 90, sm_count, 227 * 1024), random.Random(0)
    for _ in range(150):
        rows, n, k = (
            int(70000 ** rng.random()),
            16 * int(9000 ** rng.random()),
            32 * int(2000 ** rng.random()),
        )
        gated = rng.random() < 0.5
        tile = selection.choose_for_hopper(gpu, rows, n, k, gated).tile
        assert isinstance(tile, HopperTile) and tile.fits(k) and not (gated and tile.tokens_as_a)
        w8a16 = selection.choose_for_hopper_w8a16(gpu, rows, n, k + k % 64)
        assert w8a16.w8a16 and w8a16.fits(k + k % 64)


def test_a_models_shapes_on_one_rank(tmp_path):
    assert models.layer_shapes("qwen3-30b-a3b", 8, 4) == (
        [(768, 2048), (2048, 512)],
        models.Experts(32, 8, 2048, 384),
    )
    sizes = {"hidden_size": 8192, "num_attention_heads": 64, "num_key_value_heads": 8}
    config = {"text_config": {**sizes, "intermediate_size": 28672, "head_dim": None}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    dense = [(2560, 8192), (8192, 2048), (14336, 8192), (8192, 7168)]
    assert models.layer_shapes(str(tmp_path), 4, 1) == (dense, None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tune --out x", "nothing to tune"),
        ("tune ./nowhere --out x", "./nowhere: no such folder"),
        ("tune qwen3-4b --tp 5 --out x", "cannot be split over 5"),
        ("tune qwen3-4b --out x", "needs an NVIDIA GPU"),
        ("tune --fit --out x", "needs an NVIDIA GPU"),
        ("tune qwen3-4b --fit --out x", "--fit times its own shapes"),
        ("tune --fit --rows 8 --out x", "--fit times its own shapes"),
        ("bench", "needs an NVIDIA GPU"),
        ("bench serving --model ./nowhere", "./nowhere: no such folder"),
    ],
)
def test_commands_say_what_is_wrong(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert main(arguments.split()) == 1
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.mark.parametrize("higher_is_better", [False, True])
def test_a_report_counts_only_kernels_that_ran_every_case_and_escapes_names(
    tmp_path, higher_is_better
):
    odd = "<b>$x$"
    cases = [
        report.Case("g", "1", {"base": 4, odd: 2, "partial": 1}, 0.5),
        report.Case("g", "2", {"base": 8, odd: 1}),
    ]
    suite = report.Suite("u", higher_is_better, ["base", odd, "partial"], cases).as_json()
    assert suite["faults"] == [] and "errors" not in suite
    assert suite["mean_speedup"] == {"base": 1, odd: 0.25 if higher_is_better else 4}
    report.write(tmp_path, {"device": "d", "torch": "1", "triton": "2", "suites": {"s": suite}})
    texts = xml.dom.minidom.parse(str(tmp_path / "s.svg")).getElementsByTagName("text")
    assert odd in [text.firstChild.data for text in texts]
    assert ("0.25x" if higher_is_better else "4.00x") in (tmp_path / "bench.txt").read_text()


def test_every_expert_layer_gets_a_grouped_tile_that_can_run():
    rng, chosen = random.Random(0), set()
    for _ in range(3000):
        rows, experts, n, k = (int(most ** rng.random()) for most in (500_000, 1023, 1000, 1000))
        tile, w8a16 = (
            hopper_grouped.choose(rng.choice([H100, H200]), rows, experts, 16 * n, 16 * k),
            hopper_grouped.choose_for_w8a16(rows, experts),
        )
        chosen |= {(tile[:3], False), (w8a16[:3], True)}
        assert tile.capacity <= tile.widest and w8a16.capacity <= w8a16.widest
        assert tile.slabs * tile.widest <= 256 or 16 * k <= MAX_FAST_ACCUMULATION
        is_sorted = worth_sorting(torch.empty((1, rows), device="meta"), experts)
        assert w8a16.cluster == 1 and (tile.cluster == 1 or (is_sorted and tile.slabs == 2))
    compiled = hopper_grouped.KERNELS, hopper_grouped.W8A16_KERNELS
    assert chosen == {(kernel, bool(i)) for i, kernels in enumerate(compiled) for kernel in kernels}


def test_a_gpus_own_tables_come_before_its_architectures():
    own, shared = (tables.shipped(90, "cuda", name)["2048x4096"] for name in ("nvidia-h200", ""))
    (ours, theirs), large = ({e.rows: e.tile for e in entries} for entries in (own, shared)), 1024
    assert selection.choose_for_hopper(H200, 64, 2048, 4096).tile == ours[64] != theirs[64]
    assert selection.choose_for_hopper(H100, 64, 2048, 4096).tile == theirs[64]
    assert large not in ours
    assert selection.choose_for_hopper(H200, large, 2048, 4096).tile == theirs[large]
