"""What we rely on inside SGLang. When a release moves something, the failing test names it."""

import ast
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

from mxfp8_plugin.checkpoint import stream
from mxfp8_plugin.integration import compat
from mxfp8_plugin.integration.fusion import models
from mxfp8_plugin.integration.startup import flags
from support.layers import resolved_arguments

SOURCES = {path: path.read_text() for path in Path(compat.__file__).parent.rglob("*.py")}
NODES = [(name, node) for name, text in SOURCES.items() for node in ast.walk(ast.parse(text))]
IMPORTED = {
    f"{node.module}:{alias.name}"
    for _, node in NODES
    if isinstance(node, ast.ImportFrom) and node.module.startswith("sglang")
    for alias in node.names
}
FLAGS = {
    *(*flags._BACKEND_FLAGS, *flags._REFUSED_FLAGS, *flags._ONLY_VALUES),
    *(*flags._DISPATCH_FLAGS, *flags._LOAD_FORMAT_FLAGS, *models._PLAIN_FLAGS),
    *re.findall(r"(?:\bflags|worker_flags\(\))\.(\w+)\b(?!\.)", "\n".join(SOURCES.values())),
}


@pytest.mark.parametrize("key", compat.NAMES)
def test_sglang_still_has(key):
    assert compat.get(key) is not None


def test_a_name_that_has_moved_is_named(monkeypatch):
    monkeypatch.setitem(compat.NAMES, "build_model", ".model_loader.loader:_gone")
    with pytest.raises(RuntimeError, match=r"needs sglang\.srt\.model_loader\.loader:_gone"):
        compat.get("build_model")


@pytest.mark.parametrize("name", sorted(IMPORTED))
def test_sglang_still_exports(name):
    assert pkgutil.resolve_name(name.replace(":", ".")) is not None


@pytest.mark.parametrize("owner", compat.ATTRIBUTES)
def test_instances_still_get_their_attributes(owner):
    source = inspect.getsource(pkgutil.resolve_name(f"sglang.srt{owner}"))
    given = set(re.findall(r"(?:self\.|layer\.|^    )(\w+)(?::| =)", source, re.MULTILINE))
    assert set(compat.ATTRIBUTES[owner].split()) - given == set()


@pytest.mark.parametrize("name", sorted(models._MODELS))
def test_a_fused_model_is_still_there(name):
    assert inspect.isclass(pkgutil.resolve_name(f"sglang.srt.models.{name}"))


def test_every_flag_that_we_read_is_still_there(model):
    view = compat.get("resolving_view")(resolved_arguments(model))
    assert "moe_a2a_backend" in FLAGS
    assert [flag for flag in sorted(FLAGS) if not hasattr(view, flag)] == []


def test_streamed_tensors_still_carry_the_mark_that_we_look_for():
    assert compat.get("streamed_mark") == stream._REUSED_BUFFER


def test_no_other_file_uses_a_private_name_of_sglang():
    assert [name for name in IMPORTED if re.search(r"[.:]_", name)] == []
    torchs = {"_modules", "_parameters"}
    strays = [
        f"{file}: {ast.unparse(node)}"
        for file, node in NODES
        if isinstance(node, ast.Attribute) and file.name != "compat.py"
        if re.match(r"_[a-z]", node.attr) and node.attr not in torchs
        if ast.unparse(node.value) != "self"
    ]
    assert strays == []
