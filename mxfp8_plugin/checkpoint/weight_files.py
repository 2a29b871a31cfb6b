"""Decides which of a folder's safetensors files belong to its checkpoint."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from mxfp8_plugin.checkpoint.files import CheckpointError, read_json
from mxfp8_plugin.checkpoint.model_facts import text_part

INDEX = "model.safetensors.index.json"
_SINGLE, _DRAFT = "model.safetensors", "mtp.safetensors"
_NUMBERED = re.compile(r"(.*)-([0-9]{1,6})-of-([0-9]{1,6})\.safetensors")
# Mistral ships its weights twice, and PEFT and trainers leave files of their own beside a model's.
_NEVER_THE_MODEL = ("consolidated", "adapter_model", "optimizer")


class WeightFiles(NamedTuple):
    paths: list[Path]
    listed: dict[str, Path]  # the file of each tensor, if the folder has an index
    strays: list[Path]


def weight_files(folder: Path) -> WeightFiles:
    """Choose the checkpoint's files. The folder's other safetensors files are strays.

    The index decides if there is one. Next comes a numbered series or model.safetensors, and last,
    all the files. Raises CheckpointError if a series lacks a file, or if the choice is ambiguous.
    """
    present = sorted(p for p in folder.glob("*.safetensors") if not p.name.startswith("."))
    index = _read_index(folder)
    candidates = [p for p in present if not p.name.startswith(_NEVER_THE_MODEL)] or present
    paths = set(index.values()) or set(_without_index(folder, candidates))
    if not paths:
        raise CheckpointError(f"{folder} has no .safetensors file; pickled weights are not read")
    if folder / _DRAFT in present and (not index or _adds_draft_file(folder)):
        paths.add(folder / _DRAFT)
    return WeightFiles(sorted(paths), index, [path for path in present if path not in paths])


def _read_index(folder: Path) -> dict[str, Path]:
    if not (folder / INDEX).exists():
        return {}
    weight_map = read_json(folder / INDEX).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(f"{folder / INDEX} has no weight_map")
    for name, file in weight_map.items():
        if not isinstance(file, str) or Path(file).is_absolute() or ".." in Path(file).parts:
            raise CheckpointError(f"{folder / INDEX}: {name} is in {file!r}, outside the folder")
    paths = {file: folder / file for file in set(weight_map.values())}
    return {name: paths[file] for name, file in weight_map.items()}


def _without_index(folder: Path, candidates: list[Path]) -> list[Path]:
    """Choose by file name, and check that a numbered series is complete.

    Exporters write the index last, so a folder without one may be an interrupted save.
    """
    series: dict[tuple[str, int], dict[int, Path]] = defaultdict(dict)
    for path in candidates:
        if match := _NUMBERED.fullmatch(path.name):
            series[match[1], int(match[3])][int(match[2])] = path
        elif path.name == _SINGLE:
            series["model", 0][0] = path
    main = {key: files for key, files in series.items() if key[0] == "model"} or series
    if len(main) > 1:
        one, other, *_ = (min(files.values()).name for files in main.values())
        raise CheckpointError(
            f"{folder} has both {one} and {other}, and no {INDEX} that says which is the model"
        )
    for (_, total), files in main.items():
        # OpenAI numbers its files from 0 to the total.
        first = 0 if 0 in files else 1
        last = max(total - 1 + first, *files)
        if absent := [number for number in range(first, last + 1) if number not in files]:
            raise CheckpointError(
                f"{folder} has {len(files)} of {last + 1 - first} files and no {INDEX}: number "
                f"{absent[0]} of the series of {min(files.values()).name} is missing"
            )
        return list(files.values())
    return candidates


def _adds_draft_file(folder: Path) -> bool:
    """Whether SGLang reads mtp.safetensors though the index omits it, as for GLM-4 MoE."""
    config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    is_glm = "Glm4Moe" in str(config.get("architectures"))
    return is_glm and bool(text_part(config).get("num_nextn_predict_layers"))
