"""SGLang replaces some of Triton's helpers, and a kernel that names one then fails to compile."""

import importlib
import pkgutil

from triton.runtime.jit import JITFunction

from mxfp8_kernels import triton as kernels


def test_every_kernel_resolves_its_names_once_sglang_is_imported(monkeypatch):
    importlib.import_module("sglang.srt.utils.common")
    names = (module.name for module in pkgutil.iter_modules(kernels.__path__))
    modules = [importlib.import_module(f"{kernels.__name__}.{name}") for name in names]
    found = {f for module in modules for f in vars(module).values() if isinstance(f, JITFunction)}
    for function in found:
        monkeypatch.setattr(function, "hash", None)  # an earlier test may have resolved them
    assert len({function.cache_key for function in found}) == len(found) > 20
