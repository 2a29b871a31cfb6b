"""When the plugin cannot run, stops every launch that would give MXFP8 to SGLang's own code.

The contract may have failed anywhere, so this relies only on SGLang's oldest names and assumes no
signature. The installation may be broken too, so the checkpoint readers are imported on use.
"""

import functools
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.quantization.fp8 import Fp8Config

from mxfp8_plugin.integration.startup import registry


def refuse_mxfp8(reason: str) -> None:
    # SGLang replaces any "mxfp8" config class that is not an Fp8Config with its own.
    class RefusedMxfp8Config(Fp8Config):
        mxfp8_refusal = reason

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            raise RuntimeError(reason)

        @classmethod
        def from_config(cls, config: Any) -> Any:
            raise RuntimeError(reason)

    def check(model_config: Any) -> None:
        if model_config.quantization == "mxfp8":
            raise RuntimeError(reason)
        if _may_hold_mxfp8(model_config):
            raise RuntimeError(f"{model_config.model_path} may hold MXFP8, and {reason}")

    def check_again(loader: Any, source: Any = None, *args: Any) -> None:
        if (model_config := getattr(source, "model_config", None)) is not None:
            check(model_config)

    registry.claim(RefusedMxfp8Config)
    # SGLang takes most dialects for another method, and never looks "mxfp8" up for them.
    _call_after(ModelConfig, "__init__", lambda model_config, *_: check(model_config))
    # A hub checkpoint's headers can first be read once its weights have been downloaded.
    with suppress(ImportError, AttributeError):
        from sglang.srt.model_loader.loader import DefaultModelLoader

        _call_after(DefaultModelLoader, "_get_weights_iterator", check_again)


def _call_after(owner: type, name: str, then: Callable[..., None]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        then(*args)
        return result

    setattr(owner, name, wrapped)


def _may_hold_mxfp8(model_config: Any) -> bool:
    try:
        from mxfp8_plugin.integration.startup.declarations import holds_mxfp8
    except Exception:
        # Without the readers, MXFP8 cannot be told from other quantized formats.
        return bool(model_config.quantization) or _has_fp8_tensors(Path(model_config.model_path))
    return holds_mxfp8(model_config)


def _has_fp8_tensors(folder: Path) -> bool:
    from safetensors import safe_open

    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            if any(file.get_slice(name).get_dtype() == "F8_E4M3" for name in file.keys()):  # noqa: SIM118
                return True
    return False
