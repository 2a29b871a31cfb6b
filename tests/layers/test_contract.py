"""The contract with SGLang: that it is complete, and what happens when a row fails."""

import ast
import inspect
import pkgutil
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import sglang
import torch
from sglang.srt.managers import io_struct
from sglang.srt.model_loader.loader import ShardedStateLoader

from mxfp8_plugin.checkpoint import stream
from mxfp8_plugin.integration import compat
from mxfp8_plugin.integration.contract import check, patches, tested
from mxfp8_plugin.integration.contract.table import TABLE, Feature, Row
from mxfp8_plugin.integration.fusion import families, gate
from mxfp8_plugin.integration.loading import shared_experts
from mxfp8_plugin.integration.monitoring import report
from mxfp8_plugin.integration.startup import flags
from mxfp8_plugin.integration.updates import routes
from support.layers import loaded_model, resolved_arguments

SOURCES = {path: path.read_text() for path in Path(compat.__file__).parent.rglob("*.py")}
NODES = [(name, node) for name, text in SOURCES.items() for node in ast.walk(ast.parse(text))]
IMPORTED = {
    (node.module, alias.name)
    for file, node in NODES
    if isinstance(node, ast.ImportFrom) and node.module.startswith("sglang")
    if file.name != "status.py"  # which runs beside the server
    for alias in node.names
}
FLAGS = {
    *(*flags._BACKEND_FLAGS, *flags._REFUSED_FLAGS, *flags._ONLY_VALUES),
    *(*flags._DISPATCH_FLAGS, *flags._LOAD_FORMAT_FLAGS, *gate.PLAIN_FLAGS),
    *re.findall(r"(?:\bflags|worker_flags\(\))\.(\w+)\b(?![.(])", "\n".join(SOURCES.values())),
}
MXFP8 = {"quantization": "mxfp8"}


@pytest.fixture
def remove(monkeypatch, model):
    """Call it with a row's key to make this SGLang lack that name."""

    def forget():
        check.why_off.cache_clear()
        report._warn_about_sglang.cache_clear()

    def remove(key):
        monkeypatch.setitem(TABLE, key, TABLE[key]._replace(target=TABLE[key].target + "_gone"))
        forget()

    resolved_arguments(model)  # the plugin patches the real names first
    forget()
    yield remove
    monkeypatch.undo()
    forget()


def test_this_sglang_passes_and_is_recorded_as_tested():
    assert check.features_off() == []
    assert tested.untested_version() is None and tested.knows_model_code(tested.model_code())


def test_every_patch_exists():
    names = {name for row in TABLE.values() for name in (row.patch, row.patch_if_off) if name}
    assert names and all(patches.resolve(name) for name in names)


def test_the_table_lists_everything_that_is_imported():
    listed = {
        f"{module}.{name}".removesuffix(".")
        for row in TABLE.values()
        for module, _, path in [row.name.partition(":")]
        for name in ([path.partition(".")[0]] if path else ["", *row.members.split()])
    }
    assert {f"{module}.{name}" for module, name in IMPORTED} - listed == set()


def test_no_other_file_uses_a_private_name_of_sglang():
    torchs = {"_modules", "_parameters", "_version", "_forward_hooks", "_forward_pre_hooks"}
    strays = [
        f"{file}: {ast.unparse(node)}"
        for file, node in NODES
        if isinstance(node, ast.Attribute) and file.name != "compat.py"
        if re.match(r"_[a-z]", node.attr) and node.attr not in {*torchs, "_replace"}
        if ast.unparse(node.value) != "self"
    ]
    assert strays == []


def test_the_models_that_we_name_are_still_there():
    for name in families.FAMILIES:
        model = pkgutil.resolve_name(f"sglang.srt.models.{name}")
        assert Path(inspect.getfile(model)) in tested.model_code()
    files = ("deepseek_v2", "glm4_moe", "glm4_moe_lite")
    for file, block in zip(files, compat.BLOCKS_THAT_SCALE, strict=True):
        assert inspect.isclass(pkgutil.resolve_name(f"sglang.srt.models.{file}:{block}"))


def test_every_flag_that_we_read_is_still_there(model):
    view = compat.get("resolving_view")(resolved_arguments(model))
    assert "moe_a2a_backend" in FLAGS
    assert [flag for flag in sorted(FLAGS) if not hasattr(view, flag)] == []


def test_streamed_tensors_still_carry_the_mark_that_we_look_for():
    assert compat.get("streamed_mark") == stream._REUSED_BUFFER


@pytest.mark.parametrize(
    ("source", "if_called", "if_patched"),
    [
        ("def f(a, b=0): ...", True, True),
        ("def f(*args, **kwargs): ...", True, True),
        ("def f(a, b, c=0): ...", True, False),
        ("def f(a, b, **more): ...", True, False),
        ("def f(a, b, *, c): ...", False, False),
        ("def f(b, a): ...", False, False),
        ("def f(a): ...", False, False),
        ("async def f(a, b): ...", False, False),
        ("f = 3", False, False),
        ("", False, False),
    ],
)
def test_signatures(monkeypatch, source, if_called, if_patched):
    exec(source, names := {})
    if "f" in names:
        monkeypatch.setattr(sglang, "f", names["f"], raising=False)
    for patch, passes in ((None, if_called), ("a:patch", if_patched)):
        problem = check.problem.__wrapped__(Row("sglang:f", "a, b", patch))
        assert problem is None if passes else problem.startswith("sglang:f ")


def test_a_missing_attribute_is_named():
    row = Row(".layers.linear:LinearBase", members="input_size gone|output_size lost")
    assert check.problem(row) == "sglang.srt.layers.linear:LinearBase has no lost"


@pytest.mark.parametrize("version", ["1.0.2", "0.5.24.dev3"])
def test_an_untested_version_gets_one_warning(model, remove, monkeypatch, caplog, version):
    monkeypatch.setattr(sglang, "__version__", version)
    with loaded_model(model, **MXFP8) as served:
        report.report(served)  # as a draft would
    (warning,) = [r.message for r in caplog.records if r.name == report.__name__]
    assert f"not been tested on SGLang {version}" in warning


def test_a_flag_that_is_gone_is_taken_as_unset(model, monkeypatch):
    monkeypatch.setattr(flags, "_REFUSED_FLAGS", ("gone",))
    monkeypatch.setattr(flags, "_ONLY_VALUES", {"gone": 1})
    monkeypatch.setitem(gate.PLAIN_FLAGS, "gone", (None,))
    monkeypatch.setenv("MXFP8_COMPUTE", "folded")
    with loaded_model(model, **MXFP8) as served:
        assert gate._why_unfused(served) is None


def test_a_new_flag_gets_a_warning_if_it_is_set(model, remove, monkeypatch, caplog):
    known = set(tested._record()["flags"]) - {"sleep_on_idle", "enable_metrics"}
    monkeypatch.setitem(tested._record(), "flags", known)
    with loaded_model(model, sleep_on_idle=True, **MXFP8):
        assert "mxfp8 has not been tested with --sleep-on-idle\n" in caplog.text


def test_without_updates_the_model_serves_and_keeps_its_weights(model, remove, caplog):
    remove("end_update")
    with loaded_model(model, **MXFP8) as served:
        assert "no support for weight updates" in caplog.text
        with pytest.raises(ValueError, match="end_weight_update_gone is missing"):
            served.load_weights([("model.norm.weight", torch.ones(128))])
        manager = SimpleNamespace(tp_worker=SimpleNamespace(model_runner=SimpleNamespace()))
        manager.tp_worker.model_runner.model = served
        reply = routes.refuse(None, manager, io_struct.UpdateWeightFromDiskReqInput(model_path="x"))
    assert not reply.success and "end_weight_update_gone" in reply.message


def test_without_sharded_state_it_is_neither_saved_nor_loaded(model, remove, tmp_path):
    remove("refresh_gemma_norm")
    with loaded_model(model, **MXFP8) as served, pytest.raises(ValueError, match="sharded state"):
        ShardedStateLoader.save_model(served, str(tmp_path))
    with (
        pytest.raises(ValueError, match="no support for sharded state"),
        loaded_model(model, "sharded_state", **MXFP8),
    ):
        pass


def test_other_features_are_refused_only_where_they_are_used(model, remove, monkeypatch):
    monkeypatch.setenv("MXFP8_COMPUTE", "folded")
    for key in ("wrap_for_lora", "plan_shared_experts", "silu_and_mul", "read_config_file"):
        remove(key)
    assert check.why_off(Feature.CORE) is None
    with loaded_model(model, **MXFP8) as served:
        assert gate.fuse(served).words == "unfused on this SGLang"
    lora = {"enable_lora": True, "max_lora_rank": 8, "lora_target_modules": ["qkv_proj"]}
    with pytest.raises(ValueError, match="no support for LoRA"):
        resolved_arguments(model, **lora, **MXFP8)
    with pytest.raises(ValueError, match="--disable-shared-experts-fusion"):
        shared_experts.check_planned(SimpleNamespace(num_fused_shared_experts=1), "experts")
