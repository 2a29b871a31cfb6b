"""Plans the tensors and configs of a converted checkpoint, so that transformers reads it right."""

from collections.abc import Collection, Iterator
from pathlib import Path

from mxfp8_plugin.checkpoint.files import CheckpointError, Entry
from mxfp8_plugin.checkpoint.layer_names import (
    expert_slices,
    experts_of,
    layer_number,
    module_of,
    served_as,
)
from mxfp8_plugin.checkpoint.manifest import Manifest, transposed_stacks
from mxfp8_plugin.checkpoint.output_dialects import OUTPUT_DIALECTS, Json
from mxfp8_plugin.checkpoint.skeleton import skeleton_of
from mxfp8_plugin.checkpoint.writer import Output


class Conversion:
    """The output of `mxfp8 quantize`: `files` lists the tensors to write to each file.

    `chosen` names the matrices to quantize. Raises CheckpointError if transformers would silently
    load wrong values from that output.
    """

    def __init__(self, manifest: Manifest, chosen: Collection[str], dialect: str) -> None:
        self._manifest, self._chosen, self._dialect = manifest, chosen, OUTPUT_DIALECTS[dialect]
        self._skeleton = skeleton_of(manifest.config)
        self._transposed = transposed_stacks(manifest.matrices)
        self.files: dict[Path, list[Output]] = {}
        for entry in sorted(manifest.entries.values(), key=lambda e: (e.path, e.offset)):
            outputs = self.files.setdefault(entry.path.relative_to(manifest.folder), [])
            outputs += self._outputs(entry)
        self._quantized = [o for outputs in self.files.values() for o in outputs if o.scale_name]
        if self._dialect.needs_linear_layers and (output := self._first_misread()):
            module = module_of(output.source.name)
            leaf = served_as(module).rpartition(".")[2]
            other_way = f"pass --ignore {leaf}" if output.scale_name else f"quantize all {leaf}"
            raise CheckpointError(
                f"transformers would not load {output.source} from the {dialect} dialect, and "
                f"would go on with random or unscaled values. Use --dialect mxfp8, or {other_way}"
            )

    def _outputs(self, entry: Entry) -> Iterator[Output]:
        if entry.name not in self._chosen:
            yield Output(entry.name, entry.shape, entry)
            return
        shape, columns, suffix = entry.shape, 0, self._dialect.scale_suffix
        if entry.name in self._transposed:
            shape, columns = (shape[0], shape[2], shape[1]), shape[2]
        slices = expert_slices(entry.name, shape)
        if not slices or not self._splits_stack(slices[0].name):
            yield Output(entry.name, shape, entry, 0, entry.name + suffix, columns)
            return
        _, n, k = shape
        for name, expert, rows in slices:
            first = (expert * n + rows.start) * k
            yield Output(name, (rows.stop - rows.start, k), entry, first, name + suffix, columns)

    def _splits_stack(self, first_part: str) -> bool:
        """Whether to write a stack as per-expert weights, of which `first_part` is the first."""
        if self._manifest.facts.family.takes_only_stacks:
            return False
        # If transformers stacks this model's experts as it loads, it dequantizes only experts that
        # are stored one by one.
        stacks_them = self._skeleton is not None and self._skeleton.loaded_into(first_part)[0]
        return self._dialect.splits_experts or bool(stacks_them)

    def _first_misread(self) -> Output | None:
        """The first output that transformers would load wrongly from compressed-tensors.

        It applies that dialect's scales only to linear layers. In families whose experts it
        rebuilds as linear layers, it also cannot load an unquantized stack.
        """
        if self._skeleton is None:
            return None
        linear, depth = set(self._skeleton.linear_layers), self._manifest.facts.depth
        unstacks = self._manifest.facts.family.unstacked_by_transformers
        outputs = (output for outputs in self.files.values() for output in outputs)
        if unstacks and (stack := next((o for o in outputs if o.name in self._transposed), None)):
            return stack
        for output in self._quantized:
            targets, part, parts = self._skeleton.loaded_into(output.name)
            if experts_of(module_of(output.name)) and len(output.shape) == 2 and (part or unstacks):
                continue
            is_of_draft = "mtp" in output.name or (layer_number(output.name) or 0) >= depth
            is_linear = len(targets) == parts == 1 and module_of(targets[0]) in linear
            if not is_linear and not is_of_draft:
                return output
        return None

    def configs(self) -> tuple[Json, dict[str, Json]]:
        """The `quantization_config` for config.json, and any other JSON files by name."""
        quantization, side_files = self._dialect.configs(self._kept_modules())
        if self._has_stacks and "scale_fmt" in quantization:
            # transformers would load a stack without its scales. This spelling of the scale format
            # makes it raise an error instead.
            quantization["scale_fmt"] = "e8m0"
        return quantization, side_files

    def why_not_in_transformers(self) -> str | None:
        """The reason why transformers cannot load the output, or None if it can."""
        if not self._dialect.is_known_to_transformers:
            return "it does not know this dialect, and would load the weights without their scales"
        if self._has_stacks:
            return "it cannot dequantize stacks of experts, and stops at the config's scale_fmt"
        has_experts = any(experts_of(module_of(output.name)) for output in self._quantized)
        are_linear = self._manifest.facts.family.unstacked_by_transformers
        if has_experts and self._dialect.needs_linear_layers and not are_linear:
            return "it stops at this dialect's experts, whose block scales it cannot apply"
        return None

    @property
    def _has_stacks(self) -> bool:
        return any(len(output.shape) == 3 for output in self._quantized)

    def _kept_modules(self) -> list[str]:
        """The unquantized modules, under both the checkpoint's names and transformers' names."""
        matrices = [m for m in self._manifest.matrices if m.name not in self._chosen]
        kept = {"lm_head", *(matrix.module for matrix in matrices)}
        if (skeleton := self._skeleton) is not None:
            stored = {t for output in self._quantized for t in skeleton.loaded_into(output.name)[0]}
            kept |= set(skeleton.linear_layers).difference(map(module_of, stored))
            targets = (t for matrix in matrices for t in skeleton.loaded_into(matrix.name)[0])
            kept.update(filter(None, (experts_of(module_of(target)) for target in targets)))
        return sorted(kept)
