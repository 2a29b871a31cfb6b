"""The section that the converter adds to a copied model card."""

import re
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path

from mxfp8_plugin.checkpoint.layer_names import in_any_layer
from mxfp8_plugin.cli.console import printable

NAME = "README.md"
_BEGIN, _END = b"<!-- mxfp8: begin -->", b"<!-- mxfp8: end -->"
# Whole lines only: a checkpoint's text never starts a line of the section.
_SECTION = re.compile(rb"(?ms)\s*^" + _BEGIN + rb"\r?$.*?^" + _END + rb"\r?$")


def _code(lines: Iterable[str]) -> str:
    """An indented block, in which no Markdown or HTML has any meaning."""
    return "\n".join(f"    {printable(line)}" for line in lines)


def _kept_lines(kept: Mapping[str, str], quantized: Iterable[str]) -> list[str]:
    """A module that is kept in every layer gets one line, with `*` for the layer's number."""
    mixed = set(map(in_any_layer, quantized))
    names = ((name if in_any_layer(name) in mixed else in_any_layer(name)) for name in kept)
    return [f"{name}: {why}" for name, why in dict(zip(names, kept.values(), strict=True)).items()]


def quantized_section(
    facts: Mapping[str, str], kept: Mapping[str, str], quantized: Iterable[str], name: str
) -> str:
    """`kept` has the reason for each unquantized layer, and `name` is the new folder's."""
    command = f"python -m sglang.launch_server --model-path {shlex.quote(name)}"
    return "\n\n".join(
        [
            "## MXFP8",
            "This checkpoint was converted to MXFP8 with `mxfp8 quantize` of sglang-mxfp8.",
            _code(f"{key}: {value}" for key, value in facts.items()),
            "These layers are not quantized:",
            _code(_kept_lines(kept, quantized) or ["none"]),
            "With sglang-mxfp8 installed, this command serves it:",
            _code([command]),
        ]
    )


def dequantized_section(facts: Mapping[str, str]) -> str:
    return "\n\n".join(
        [
            "## Dequantized",
            "This checkpoint was converted to floats with `mxfp8 dequantize` of sglang-mxfp8. Its "
            "weights still carry the rounding of its source.",
            _code(f"{key}: {value}" for key, value in facts.items()),
        ]
    )


def add_section(card: Path, section: str) -> None:
    """Append the section in UTF-8, in place of any from an earlier conversion."""
    rest = _SECTION.sub(b"", card.read_bytes())
    card.write_bytes(b"\n\n".join([rest.rstrip(b"\n"), _BEGIN, section.encode(), _END]) + b"\n")
