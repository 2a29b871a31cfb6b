"""The SGLang releases that the project tests. Others serve too, if they pass the contract.

After testing a new release, run this module as a program beside it to add it to tested.json.
"""

import hashlib
import inspect
import json
from functools import cache
from pathlib import Path
from typing import Any

import sglang

from mxfp8_plugin.integration.contract.check import find
from mxfp8_plugin.integration.contract.table import TABLE

_RECORD = Path(__file__).with_name("tested.json")
_SRT = Path(sglang.__file__).with_name("srt")

# The code through which a fused model's activations pass.
_MODEL_CODE = (
    *(f"models/{name}.py" for name in ("llama", "mistral", "mixtral", "utils")),
    *(f"models/{name}.py" for name in ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe")),
    *(f"models/{name}.py" for name in ("deepseek_v2", "glm4_moe")),
    *(f"layers/{name}.py" for name in ("activation", "layernorm", "linear", "radix_attention")),
    "layers/rotary_embedding/base.py",
    *(f"layers/moe/{name}.py" for name in ("fused_moe_triton/layer", "token_dispatcher/standard")),
    "layers/moe/topk.py",
    "layers/layer_boundary/**/*.py",
)


@cache
def _record() -> dict[str, Any]:
    """Under "versions", each release's digest of the model code. Under "flags", all their flags."""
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
def model_code() -> list[Path]:
    return [path for pattern in _MODEL_CODE for path in sorted(_SRT.glob(pattern))]


def _digest() -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in model_code())).hexdigest()[:16]


def knows_model_code() -> bool:
    """Whether those files are, byte for byte, a tested release's. The version string may differ."""
    return _digest() in _record()["versions"].values()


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
    versions = dict(sorted({**_record()["versions"], _version(): _digest()}.items()))
    flags = sorted(_flag_names().union(_record()["flags"]))
    _RECORD.write_text(json.dumps({"versions": versions, "flags": flags}, indent=1) + "\n")
