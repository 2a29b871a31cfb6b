"""The SGLang releases that the project tests. Others serve too, if they pass the contract.

After testing a new release, run this module as a program beside it to add it to tested.json.
"""

import hashlib
import inspect
import json
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any

import sglang

from mxfp8_plugin.integration.contract.check import find
from mxfp8_plugin.integration.contract.table import TABLE

_RECORD = Path(__file__).with_name("tested.json")
_SRT = Path(sglang.__file__).with_name("srt")

# The code through which every fused model's activations pass.
_LAYER_CODE = (
    *(f"layers/{name}.py" for name in ("activation", "layernorm", "linear", "radix_attention")),
    "layers/rotary_embedding/base.py",
    *(f"layers/moe/{name}.py" for name in ("fused_moe_triton/layer", "token_dispatcher/standard")),
    "layers/moe/topk.py",
    "layers/layer_boundary/**/*.py",
    "models/utils.py",
)
# The files in models/. Each has its own digest, so that editing one leaves the other models known.
_MODEL_CODE = (
    *("llama", "mistral", "mixtral", "gpt_oss", "qwen2", "qwen2_moe", "qwen2_vl", "qwen2_5_vl"),
    *("qwen3", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe", "qwen3_next", "qwen3_5", "qwen3_5_text"),
    *("deepseek_v2", "glm4_moe", "glm4_moe_lite", "kimi_k25", "kimi_linear"),
    *("minimax_m2", "minimax_m3", "minimax_m3_vl"),
    *("gemma", "gemma2", "gemma3_causal", "gemma3_mm", "gemma4_causal", "gemma4_mm"),
)


@cache
def _record() -> dict[str, Any]:
    """Under "versions", each release's digests of the model code. Under "flags", their flags."""
    record: dict[str, Any] = json.loads(_RECORD.read_bytes())
    return record


def _version() -> str:
    return str(sglang.__version__).partition("+")[0]


def untested_version() -> str | None:
    if _version() in (versions := _record()["versions"]):
        return None
    return (
        f"mxfp8 has not been tested on SGLang {sglang.__version__}, only on {', '.join(versions)}"
    )


@cache
def _parts() -> dict[str, list[Path]]:
    layers = [path for pattern in _LAYER_CODE for path in sorted(_SRT.glob(pattern))]
    return {"layers": layers} | {name: [*_SRT.glob(f"models/{name}.py")] for name in _MODEL_CODE}


def model_code() -> set[Path]:
    return {path for paths in _parts().values() for path in paths}


def _digests(files: Collection[Path]) -> dict[str, str]:
    return {
        name: hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()[:16]
        for name, paths in _parts().items()
        if name == "layers" or any(path in files for path in paths)
    }


def knows_model_code(files: Collection[Path]) -> bool:
    """Whether the layers, and the listed models among these files, are one tested release's.

    They must be equal byte for byte. The version string may differ.
    """
    digests = _digests(files).items()
    return any(digests <= release.items() for release in _record()["versions"].values())


def _flag_names() -> set[str]:
    fields = inspect.signature(find(TABLE["flags"])).parameters
    return {name for name in fields if not name.startswith("_")}


def unknown_flags(server_args: Any) -> list[str]:
    """The flags that are set and that no tested release has."""
    defaults = find(TABLE["flags"])(model_path=server_args.model_path)
    return [
        f"--{name.replace('_', '-')}"
        for name in sorted(_flag_names().difference(_record()["flags"]))
        if getattr(server_args, name) != getattr(defaults, name)
    ]


if __name__ == "__main__":
    versions = dict(sorted({**_record()["versions"], _version(): _digests(model_code())}.items()))
    flags = sorted(_flag_names().union(_record()["flags"]))
    _RECORD.write_text(json.dumps({"versions": versions, "flags": flags}, indent=1) + "\n")
