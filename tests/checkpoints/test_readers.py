import copy
import fnmatch
import json
import random
import re
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from mxfp8_kernels import quantize
from mxfp8_plugin.checkpoint import layer_names, patterns
from mxfp8_plugin.checkpoint.dialects import read_dialect
from mxfp8_plugin.checkpoint.dialects.base import Fields
from mxfp8_plugin.checkpoint.files import CheckpointError, Entry
from mxfp8_plugin.checkpoint.manifest import Matrix, read_manifest
from mxfp8_plugin.checkpoint.patterns import Patterns
from mxfp8_plugin.checkpoint.quantized_tensor import QuantizedTensor, encode
from mxfp8_plugin.cli.main import main
from mxfp8_plugin.policy.coverage import Coverage
from mxfp8_plugin.policy.rules import Decision, Layer, Policy, Reason
from support import dialects
from support.dialects import EXAMPLES, PRODUCED, PRODUCERS, edit_tensors
from support.numerics import weights

DOWN = "model.layers.0.mlp.down_proj"


def dequantized(folder):
    manifest = read_manifest(folder)
    manifest.raise_errors()
    return {m.name: m.read().float() for m in manifest.matrices if m.quantized}


def dialect_of(config):
    return read_dialect(Fields(config, "config.json"), None)


def test_the_main_producers_have_fixtures():
    assert {"auto-round", "compressed-tensors", "modelopt", "torchao"} <= set(PRODUCERS)


@pytest.mark.parametrize("name", PRODUCERS)
def test_dequantizes_exactly_as_the_producer_does(name):
    got, want = dequantized(PRODUCED / name), load_file(PRODUCED / f"{name}.decoded.safetensors")
    assert got.keys() == want.keys()
    for key in want:
        assert torch.equal(got[key], want[key].float()), key
    assert all(read_manifest(PRODUCED / name).dialect.quantizes(k[: -len(".weight")]) for k in want)


@pytest.mark.parametrize("name", EXAMPLES)
def test_dequantizes_each_dialect_with_ragged_edges(tmp_path, name):
    want = dialects.write(PRODUCED / "bf16", tmp_path, EXAMPLES[name])
    assert read_manifest(tmp_path).dialect.name == EXAMPLES[name].dialect
    torch.testing.assert_close(dequantized(tmp_path), want, rtol=0, atol=0)


def test_swizzled_scales_of_several_tiles():
    q = quantize(weights(300, 288))
    swizzled = torch.zeros(3 * 3 * 512, dtype=torch.uint8)
    for r in range(300):
        for c in range(9):
            swizzled[(r // 128 * 3 + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4] = (
                q.scales[r, c]
            )
    assert torch.equal(encode(q.data, "w", swizzled.view(96, 48), "s").float(), q.dequantize())


@pytest.mark.parametrize(
    ("operation", "stays_quantized"),
    [
        (lambda w: w[1], True),
        (lambda w: w[1, 3], True),
        (lambda w: w.unbind()[2], True),
        (lambda w: w[0].chunk(2)[1].contiguous().detach(), True),
        (lambda w: w.split([3, 5], dim=1)[1], True),
        (lambda w: w[:, 1::2], True),
        (lambda w: w.narrow(-1, 32, 48), True),
        (lambda w: w[..., 16:48], False),
        (lambda w: w[..., ::2], False),
        (lambda w: w.transpose(1, 2), False),
        (lambda w: w.view(24, 96), False),
        (lambda w: torch.cat([w[0], w[2]]) + 1, False),
        (lambda w: torch.zeros(8, 96).copy_(w[2]), False),
    ],
)
def test_a_models_loader_sees_the_dequantized_values(operation, stays_quantized):
    q = quantize(weights(3, 8, 96))
    result = operation(encode(q.data, "w", q.scales, "s"))
    assert isinstance(result, QuantizedTensor) == stays_quantized
    assert torch.equal(result.float(), operation(q.dequantize(torch.bfloat16)).float())


def test_a_change_in_place_is_refused_and_not_lost():
    q = quantize(weights(8, 96))
    with pytest.raises(CheckpointError, match="in place"):
        encode(q.data, "w", q.scales, "s").mul_(2)


CT, QUARK = EXAMPLES["compressed-tensors"].config, EXAMPLES["quark"].config
ROUND = {"quant_method": "auto-round", "bits": 8, "group_size": 32, "data_type": "mx_fp"}


@pytest.mark.parametrize(
    ("config", "left_out", "quantized"),
    [
        (
            {"quant_method": "mxfp8", "ignored_layers": ["a.layers.1."]},
            "a.layers.1.x",
            "a.layers.11.x",
        ),
        (
            {"quant_method": "mxfp8", "ignored_layers": ["mlp.gate"]},
            "m.mlp.gate",
            "m.mlp.gate_proj",
        ),
        ({"quant_method": "mxfp8", "ignored_layers": ["model.x"]}, "llm.model.x", "llm.model.y"),
        ({"quant_algo": "MXFP8", "ignore": ["a.layers.1*"]}, "a.layers.11.x", "b.a.layers.1.x"),
        ({"quant_algo": "MXFP8", "exclude_modules": ["tower"]}, "tower.0.fc", "towers.0.fc"),
        ({**CT, "ignore": ["re:layers.1"]}, "layers.11.x", "model.layers.1.x"),
        ({**CT, "ignore": ["layers.1"]}, "layers.1", "layers.1.x"),
        ({**QUARK, "exclude": ["*.mlp.*"]}, "m.0.mlp.up_proj", "m.0.attn.q_proj"),
        ({**ROUND, "block_name_to_quantize": "a.layers,b.blocks"}, "c.layers.0.x", "b.blocks.0.x"),
        ({**ROUND, "extra_config": {".*o_proj": {"bits": 16}}}, "m.0.o_proj", "m.0.q_proj"),
        ({"mode": "mxfp8", "m.0.o_proj": False}, "m.0.o_proj", "m.1.o_proj"),
    ],
)
def test_ignore_lists_follow_the_producers_rules(config, left_out, quantized):
    assert not dialect_of(config).quantizes(left_out)
    assert dialect_of(config).quantizes(quantized)


INT4 = {"targets": ["re:.*experts"], "weights": {"type": "int", "num_bits": 4}}
ASYMMETRIC = {**INT4, "weights": {**INT4["weights"], "symmetric": False}}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "inkling2"}, "quantized as inkling2"),
        ({"quant_method": "mxfp4"}, "quantized as mxfp4"),
        ({"quant_method": "fp8"}, "quantized as fp8"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "as modelopt nvfp4"),
        ({"bits": 4, "mode": "affine"}, "as affine"),
        ({**ROUND, "data_type": "mx_fp8e5m2"}, "as auto-round"),
        ({**ROUND, "extra_config": {"experts": {"bits": 6}}}, "MXFP6 is used for experts"),
        (
            {**CT, "config_groups": {**CT["config_groups"], "b": ASYMMETRIC}},
            "INT4 is used for re:.*experts",
        ),
        ({**CT, "transform_config": {"config_groups": {}}}, "TRANSFORM_CONFIG"),
        (
            {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {"a": {"quant_algo": "MXFP8"}, "b.w1": {"quant_algo": "NVFP4"}},
            },
            "NVFP4 is used for b.w1",
        ),
        ({"quant_method": "mxfp8", "ignored_layers": "lm_head"}, "ignored_layers must be a list"),
        ({**CT, "ignore": ["re:("]}, "not a valid pattern"),
        ({**CT, "ignore": ["re:((a{999}){999}){999}"]}, "repeats too often"),
    ],
)
def test_what_is_not_served_is_refused_by_name(config, message):
    with pytest.raises(CheckpointError, match=f"config.json: .*{message}"):
        dialect_of(config)


@pytest.mark.parametrize(
    "config",
    [
        {**ROUND, "extra_config": {"experts": {"bits": 4}}},
        {**CT, "config_groups": {**CT["config_groups"], "b": INT4}},
        {"quant_method": "mxfp8", "moe_quant_algo": "MXFP4"},
        {"quant_method": "fp8", "weight_block_size": [32, 32], "expert_dtype": "fp4"},
    ],
)
def test_experts_may_be_declared_to_have_four_bits(config):
    assert dialect_of(config).four_bit and not dialect_of(CT).four_bit


def test_counted_repeats_side_by_side_are_cheap():
    pattern = "re:" + "|".join(rf"m\.\d{{2}}\.proj{index}$" for index in range(17))
    dialect = dialect_of({**CT, "ignore": [pattern]})
    assert not dialect.quantizes("m.12.proj16") and dialect.quantizes("m.1.proj16")


@pytest.mark.parametrize(
    "config",
    [
        lambda names: {"quant_algo": "MXFP8", "ignore": names},
        lambda names: {"quant_algo": "MXFP8", "ignore": [f"{name}*" for name in names]},
        lambda names: {"quant_method": "mxfp8", "ignored_layers": [f"*{name}" for name in names]},
        lambda names: {**CT, "ignore": [f"re:.*{re.escape(name)}$" for name in names]},
        lambda names: {**ROUND, "extra_config": {re.escape(n): {"bits": 16} for n in names}},
    ],
)
def test_a_list_of_every_expert_is_not_tried_in_turn(config, monkeypatch):
    tried, compile_pattern = [], patterns._compile

    def counting(text, expression):
        match = compile_pattern(text, expression).match
        return SimpleNamespace(match=lambda name, **how: tried.append(text) or match(name, **how))

    monkeypatch.setattr(patterns, "_compile", counting)
    names = [f"model.layers.{i}.moe.experts.{e}.w1" for i in range(12) for e in range(32)]
    dialect = dialect_of(config(names))
    assert not any(map(dialect.quantizes, names))
    assert all(dialect.quantizes(name.replace("w1", "w2")) for name in names)
    assert len(tried) <= 2 * len(names) * 32


def test_looking_patterns_up_finds_what_trying_each_would():
    rng = random.Random(0)

    def dotted(pieces):
        return ".".join(rng.choices(pieces, k=rng.randint(1, 5)))

    for _ in range(3000):
        glob, name = dotted(["a", "ab", "1", "*", "a*", "?", "*b"]), dotted(["a", "ab", "1"])
        assert (name in Patterns.of_names([glob], globs=True)) == fnmatch.fnmatchcase(name, glob)
        expression = rng.choice(["", ".*", "^"]) + re.escape(dotted(["a", "ab", "b", "1"]))
        found = name in Patterns.of_names([f"re:{expression}"], globs=False)
        assert found == bool(re.match(expression, name))


def test_a_pattern_that_would_run_for_ever_is_stopped():
    dialect = dialect_of({**CT, "ignore": [r"re:(\w|\w\w|\.)+\1\1!"]})
    with pytest.raises(ValueError, match="takes too long"):
        dialect.quantizes(
            "model.language_model.layers.10.block_sparse_moe.shared_experts.gate_proj" * 2 + "?!"
        )


def test_layers_are_found_under_other_prefixes():
    def matrix(name, quantized):
        entry = Entry(name, torch.uint8, (1, 1), None, 0)
        return Matrix(f"{name}.weight", entry, entry if quantized else None)

    stored = {
        "model.language_model.layers.0.mlp.down_proj": True,
        "model.language_model.layers.0.mlp.shared_expert.down_proj": False,
        "model.language_model.layers.0.block_sparse_moe.experts.0.w1": True,
        "model.vision_tower.encoder.layers.0.mlp.down_proj": False,
    }
    coverage = Coverage(Policy(online=True), [matrix(*item) for item in stored.items()])
    for layer, decision in {
        "language_model.model.layers.0.mlp.down_proj": Decision(),
        "model.layers.0.mlp.experts": Decision(),
        "model.layers.0.mlp.shared_expert.down_proj": Decision(Reason.STORED),
        "vision_tower.encoder.layers.0.mlp.down_proj": Decision(Reason.STORED),
        "model.layers.1.mlp.down_proj": Decision(is_final=False),
    }.items():
        assert coverage.decide(Layer(layer, layer_names.linear_parts(layer, {}))) == decision


@pytest.fixture
def stored(tmp_path):
    dialects.write(PRODUCED / "bf16", tmp_path / "stored", EXAMPLES["mxfp8"])
    return tmp_path / "stored"


def errors(folder, capsys):
    status = main(["inspect", str(folder), "--json", "--device", "cpu"])
    report = json.loads(capsys.readouterr().out)
    found = report.get("faults") or ([report["error"]] if "error" in report else [])
    assert status == bool(found)
    return found


def change(name, how):
    return lambda tensors: tensors.update({name: how(tensors[name])})


SCALE = f"{DOWN}.weight_scale_inv"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda t: t.pop(SCALE), f"{DOWN}.weight is FP8, but its scales are missing"),
        (lambda t: t.update({f"{DOWN}.weight_scale": t[SCALE].clone()}), "is extra"),
        (change(f"{DOWN}.weight", lambda w: w.bfloat16()), f"{SCALE} is extra"),
        (change(SCALE, lambda s: s.T), f"{SCALE} has shape [5, 64], but a weight of [64, 160]"),
        (change(SCALE, lambda s: s[:2]), f"{SCALE} has shape [2, 5], as for blocks of [32, 32]"),
        (change(SCALE, lambda s: s.fill_(255)), f"{SCALE} holds NaN"),
        (change(SCALE, lambda s: s.float()), "which is no power of two"),
        (change(SCALE, lambda s: -torch.ones(s.shape)), "holds -1, which is no power of two"),
        (change(SCALE, lambda s: s.int()), f"{SCALE} is torch.int32"),
        (change(f"{DOWN}.weight", lambda w: w.view(torch.float8_e5m2)), "is torch.float8_e5m2"),
        (change("model.norm.weight", lambda w: w / 0), "model.norm.weight holds NaN or Inf"),
    ],
)
def test_each_fault_names_its_file_and_tensor(stored, capsys, damage, message):
    edit_tensors(stored, damage)
    first = errors(stored, capsys)[0]
    assert first.startswith(f"{stored}/model.safetensors: ")
    assert message in first


def test_faults_of_files_are_all_listed(stored, capsys):
    dialects.shard(stored)
    (stored / "config.json").write_text("{")
    (stored / "model-1.safetensors").unlink()
    weights_file = stored / "model-2.safetensors"
    weights_file.write_bytes(weights_file.read_bytes()[:-1])
    config, missing, short = errors(stored, capsys)
    assert "config.json is not valid JSON" in config
    assert "model-1.safetensors is missing" in missing
    assert "model-2.safetensors is truncated" in short


def test_an_index_cannot_lead_out_of_the_folder(stored, capsys):
    index = {"weight_map": {"a": "../stored/model.safetensors"}}
    (stored / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "outside the folder" in errors(stored, capsys)[0]


def test_mxfp8_tensors_that_the_config_does_not_declare(stored, capsys):
    dialects.edit_json(stored / "config.json", lambda config: config.pop("quantization_config"))
    assert main(["inspect", str(stored), "--json", "--device", "cpu"]) == 0
    assert "no config says so" in json.loads(capsys.readouterr().out)["notes"][0]


def test_pickles_are_not_opened(stored, capsys):
    (stored / "model.safetensors").rename(stored / "pytorch_model.bin")
    assert "pickled weights are not read" in errors(stored, capsys)[0]


JUNK = [
    None,
    True,
    False,
    0,
    -1,
    8,
    32,
    2**70,
    1.5,
    "",
    "MXFP8",
    "re:[",
    "\x1b",
    [],
    [1, 32],
    [[]],
    {},
    {"a": 1},
]


def mutate(value, rng):
    """Replace, drop or rename one node of a JSON value, in place."""
    keys = list(value) if isinstance(value, dict) else range(len(value))
    key = rng.choice(keys)
    if isinstance(value[key], dict | list) and value[key] and rng.random() < 0.8:
        mutate(value[key], rng)
    elif rng.random() < 0.2:
        dropped = value.pop(key)
        if isinstance(value, dict) and rng.random() < 0.5:
            value[rng.choice([key + "_inv", key[1:], "re:(" + key])] = dropped
    else:
        value[key] = copy.deepcopy(rng.choice(JUNK))


def test_mutated_configs_give_a_dialect_or_a_clear_error():
    rng = random.Random(0)
    configs = [example.config or example.side_file for example in EXAMPLES.values()]
    configs += [
        json.loads((PRODUCED / p / "config.json").read_text())["quantization_config"]
        for p in PRODUCERS
    ]
    outcomes = set()
    for config in configs * 300:
        config = copy.deepcopy(config)
        mutate(config, rng)
        try:
            dialect = dialect_of(config)
            assert dialect or not config
            outcomes.add(bool(dialect) and dialect.quantizes(DOWN))
        except CheckpointError as error:
            assert str(error).startswith("config.json: ")
            outcomes.add("refused")
    assert outcomes == {True, False, "refused"}


def test_enum_values_may_have_any_case():
    def shout(value):
        if isinstance(value, dict):
            return {key: shout(item) for key, item in value.items()}
        return value.upper() if isinstance(value, str) else value

    for name in PRODUCERS:
        config = json.loads((PRODUCED / name / "config.json").read_text())["quantization_config"]
        clean, loud = dialect_of(config), dialect_of(shout(config))
        assert (loud.name, loud.weight_only) == (clean.name, clean.weight_only)


@pytest.mark.parametrize("name", ["modelopt", "torchao"])
def test_mutated_headers_give_the_right_values_or_a_fault(tmp_path, capsys, name):
    rng, folder = random.Random(0), shutil.copytree(PRODUCED / name, tmp_path / name)
    want, content = dequantized(folder), (folder / "model.safetensors").read_bytes()
    size = int.from_bytes(content[:8], "little")
    refused = 0
    for attempt in range(150):
        header = json.loads(content[8 : 8 + size])
        fields = header[rng.choice([key for key in header if key != "__metadata__"])]
        if attempt % 3 == 0:
            mutate(header, rng)
        elif attempt % 3 == 1:
            fields["dtype"] = rng.choice(["U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0", "F16", "F4"])
        else:
            count = torch.Size(fields["shape"]).numel()
            fields["shape"] = rng.choice(
                [fields["shape"][::-1], [count], [1, *fields["shape"]], [1, 1, 1, count]]
            )
        text = json.dumps(header).encode()
        (folder / "model.safetensors").write_bytes(
            len(text).to_bytes(8, "little") + text + content[8 + size :]
        )
        if errors(folder, capsys):
            refused += 1
        else:
            got = dequantized(folder)
            assert got.keys() == want.keys()
            for key in want:
                # Swizzled scales fit a small weight either way round. The server knows which.
                assert (
                    torch.equal(got[key], want[key])
                    or got[key].shape == want[key].T.shape != want[key].shape
                )
    assert 0 < refused < 150
