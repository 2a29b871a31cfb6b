"""Run as a program: prints as JSON why SGLang does not hand "mxfp8" to the plugin, or null."""

import json
import os
from importlib import metadata

from sglang.srt.layers.quantization import get_quantization_config
from sglang.srt.plugins import load_plugins


def why_inactive() -> str | None:
    if "mxfp8" not in metadata.entry_points(group="sglang.srt.plugins").names:
        return "sglang-mxfp8 is not installed in this environment"
    load_plugins()
    config = get_quantization_config("mxfp8")
    if not config.__module__.startswith("mxfp8_plugin."):
        return f"SGLang skips it, with SGLANG_PLUGINS={os.environ.get('SGLANG_PLUGINS')!r}"
    if config.__module__.endswith(".registry"):  # whose stand-in raises the reason
        config()
    return None


if __name__ == "__main__":
    print(json.dumps(why_inactive()))
