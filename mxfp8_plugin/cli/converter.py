"""What `mxfp8 quantize` and `mxfp8 dequantize` share: writing a checkpoint, and its report."""

import argparse
import json
import math
import os
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from mxfp8_plugin.checkpoint import files
from mxfp8_plugin.checkpoint.source import Source
from mxfp8_plugin.checkpoint.storage import is_kv_scale
from mxfp8_plugin.checkpoint.weight_files import INDEX
from mxfp8_plugin.checkpoint.writer import Output, Writer
from mxfp8_plugin.cli import console, model_card, other_files
from mxfp8_plugin.cli.destination import check_destination, staged

Json = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help="a checkpoint's folder or hub id")
    parser.add_argument("destination", metavar="DST", type=Path, help="the folder to create")
    parser.add_argument("--overwrite", action="store_true", help="replace a checkpoint at DST")
    console.add_device_flag(parser)


class Converter:
    """One run of either command. It checks the source and the destination at once."""

    def __init__(self, args: argparse.Namespace, dtype: torch.dtype = torch.bfloat16) -> None:
        self._args, self._began = args, time.monotonic()
        self._device = console.chosen_device(args.device)
        if self._device.type == "xpu":  # the writer runs on CUDA or the CPU, with the same output
            self._device = torch.device("cpu")
        self.source = Source(files.locate(args.source, wanted=files.WITH_DOCUMENTS), dtype)
        stored = self.source.stored
        self._others = other_files.sort_files(stored)
        stored.stamps.update((path, files.stamp(path)) for path in self._others.copied)
        self._held = [*other_files.everything_in(stored.folder), *stored.stamps]
        check_destination(args.destination, stored.folder, self._held, args.overwrite)

    @property
    def source_format(self) -> str:
        dialect = self.source.stored.dialect
        return "floats" if dialect is None or not self.source.is_quantized else dialect.name

    def origin(self) -> dict[str, str]:
        """For the model card, which will be published: so a folder's name without its path."""
        is_local = Path(os.path.expanduser(self._args.source)).is_dir()
        name = self.source.stored.folder.absolute().name if is_local else self._args.source
        return {"source": name, "source format": self.source_format}

    def write(
        self,
        outputs: Sequence[Output],
        configs: Mapping[str, Json],
        card_section: str,
        rounding: str = "rceil",
    ) -> Json:
        """Write the tensors, and `configs` by file name in their order. Returns the report."""
        args, stored, others = self._args, self.source.stored, self._others
        folder, plan = stored.folder, defaultdict[Path, list[Output]](list)
        for output in outputs:
            plan[output.source.entry.path.relative_to(folder)].append(output)
        tensors = [(file, *t) for file, held in plan.items() for o in held for t in o.tensors()]
        after = sum(math.prod(shape) * dtype.itemsize for _, _, dtype, shape in tensors)
        needed = after + sum(path.stat().st_size for path in others.copied)

        torch.set_num_threads(1)  # the writer has threads of its own
        with staged(args.destination, folder, self._held, args.overwrite, needed) as target:
            other_files.copy(others.copied, folder, target)
            if (target / model_card.NAME).is_file():
                model_card.add_section(target / model_card.NAME, card_section)
            for file in plan:
                (target / file).parent.mkdir(parents=True, exist_ok=True)
            try:
                with console.progress("converting", sum(o.source_bytes for o in outputs)) as bar:
                    writer = Writer(self._device, rounding, bar.update)
                    writer.write({target / file: held for file, held in plan.items()})
            finally:
                stored.check_unchanged()  # if a read failed, a changed source is the likely cause
            if len(plan) > 1 or (folder / INDEX).exists():
                weight_map = {name: str(file) for file, name, _, _ in tensors}
                configs = {
                    INDEX: {"metadata": {"total_size": after}, "weight_map": weight_map},
                    **configs,
                }
            for name, content in configs.items():
                (target / name).write_text(json.dumps(content, indent=2) + "\n")
        kv_scales = set(filter(is_kv_scale, stored.entries)).difference(o.name for o in outputs)
        left_out = {str(path.relative_to(folder)): why for path, why in others.left_out.items()}
        return {
            "destination": str(args.destination),
            "source_format": self.source_format,
            "device": str(self._device),
            "added_error": _added_error(writer.squares) if self.source.is_quantized else None,
            "dropped": [*self.source.dropped, *sorted(kv_scales)],
            "copied": [str(path.relative_to(folder)) for path in others.copied],
            "left_out": left_out
            | dict.fromkeys(files.not_downloaded(args.source, folder), "not downloaded"),
            "notes": list(self.source.notes),
            "source_bytes": sum(entry.nbytes for entry in stored.entries.values()),
            "bytes": after,
            "seconds": round(time.monotonic() - self._began, 2),
        }


def _added_error(changed: Mapping[str, Sequence[float]]) -> Json:
    """The relative error in the 2-norm over the weights that changed, and that of the worst."""
    if not changed:
        return {"changed": 0, "overall": 0.0, "worst": 0.0, "worst_weight": None}
    worst, name = max((math.sqrt(change / total), n) for n, (change, total) in changed.items())
    change, total = map(sum, zip(*changed.values(), strict=True))
    overall = math.sqrt(change / total)
    return {"changed": len(changed), "overall": overall, "worst": worst, "worst_weight": name}


def sizes(result: Json) -> str:
    before, after = console.size(result["source_bytes"]), console.size(result["bytes"])
    return f"{before} became {after} in {result['seconds']} s on {result['device']}"


def report_lines(result: Json) -> Iterator[str]:
    if (error := result["added_error"]) and error["changed"]:
        yield (
            f"Rounding again changed {error['changed']} matrices by a relative error of "
            f"{error['overall']:.2e}, and {error['worst_weight']} most, by {error['worst']:.2e}."
        )
    elif error:
        yield "No value changed."
    if dropped := result["dropped"]:
        yield f"Dropped {len(dropped)} tensors that only the old format uses, such as {dropped[0]}."
    yield f"Other files copied: {len(result['copied'])}."
    yield from (f"Left out {name}: {reason}." for name, reason in result["left_out"].items())
    yield from (f"Note: {note}." for note in result["notes"])
