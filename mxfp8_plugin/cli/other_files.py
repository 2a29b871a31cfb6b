"""Decides whether the converter copies or leaves out each file that it does not convert."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mxfp8_plugin.checkpoint import files
from mxfp8_plugin.checkpoint.dialects import SIDE_FILE
from mxfp8_plugin.checkpoint.manifest import Manifest
from mxfp8_plugin.checkpoint.weight_files import INDEX

# Files with these suffixes are trainer state, or weights that a loader could mistake for the
# quantized ones.
_OTHER_WEIGHTS = (".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx", ".onnx_data")
_TRAINING_STATE = re.compile(r"checkpoint-\d+|global_step_?\d+|iter_\d+|optimizer\.safetensors")
_QUANTIZATION_FILES = (SIDE_FILE, "quantization_config.json", "quantize_config.json", "recipe.yaml")
_REWRITTEN = ("config.json", INDEX)


class OtherFiles(NamedTuple):
    copied: list[Path]
    left_out: dict[Path, str]  # with the reason


def everything_in(folder: Path) -> list[Path]:
    """Every path under the folder, following links to folders without looping."""
    found, seen = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        found += [Path(parent, name) for name in (*folders, *names)]
        real = Path(parent).resolve()
        if real in seen or (real in folder.resolve().parents):
            folders.clear()
        seen.add(real)
    return found


def sort_files(manifest: Manifest) -> OtherFiles:
    result = OtherFiles([], {})
    converted = {entry.path for entry in manifest.entries.values()}
    converted.update(manifest.folder / name for name in _REWRITTEN)
    for path, reason in _walk(manifest, manifest.folder, converted):
        if reason is None:
            result.copied.append(path)
        else:
            result.left_out[path] = reason
    return result


def _walk(
    manifest: Manifest, folder: Path, converted: set[Path]
) -> Iterator[tuple[Path, str | None]]:
    for path in sorted(set(folder.iterdir()) - converted):
        holds_converted = any(path in file.parents for file in converted)
        reason = None if holds_converted else _reason_to_leave_out(manifest, path)
        if reason is None and path.is_dir():
            yield from _walk(manifest, path, converted)
        else:
            yield path, reason


def _reason_to_leave_out(manifest: Manifest, path: Path) -> str | None:
    name = path.name
    if name.startswith("."):
        return "hidden"
    if _TRAINING_STATE.fullmatch(name):
        return "a trainer's state"
    if path.is_dir():
        if path.is_symlink():
            return "a link to a folder"
        has_copy = any(_repeats_the_model(manifest, file) for file in path.glob("*.safetensors"))
        return "another copy of the weights" if has_copy else None
    if not path.is_file():
        return "a broken link, or no regular file"
    if path.parent == manifest.folder and name in _QUANTIZATION_FILES:
        return "the source's quantization config"
    is_index = name.endswith(".index.json") and (name != INDEX or path.parent == manifest.folder)
    if name.startswith("consolidated") or name.endswith(_OTHER_WEIGHTS) or is_index:
        return "weights or state in another format"
    is_copy = name.endswith(".safetensors") and _repeats_the_model(manifest, path)
    return "another copy of the weights" if is_copy else None


def _repeats_the_model(manifest: Manifest, file: Path) -> bool:
    """Whether most of a file's tensors match the model's in both name and shape.

    Names alone are not enough: an audio codec or a second encoder may share names with the model.
    """
    with suppress(files.CheckpointError):
        header = files.read_header(file)
        ours = (manifest.entries.get(entry.name) for entry in header)
        same = sum(o is not None and o.shape == e.shape for o, e in zip(ours, header, strict=True))
        return 2 * same > len(header)
    return False


def copy(paths: list[Path], source: Path, target: Path) -> None:
    """Copy contents only: a hub cache holds links, and the source's files may be read-only."""
    for path in paths:
        destination = target / path.relative_to(source)
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, destination)
