"""Plans the tensors and configs of a converted checkpoint, and says which engines load it."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import accumulate

from mxfp8_plugin.checkpoint.files import CheckpointError
from mxfp8_plugin.checkpoint.layer_names import (
    expert_slices,
    experts_of,
    in_tower,
    layer_number,
    module_of,
    served_as,
)
from mxfp8_plugin.checkpoint.output_dialects import (
    OUTPUT_DIALECTS,
    STOPS_TRANSFORMERS,
    Contents,
    Json,
)
from mxfp8_plugin.checkpoint.skeleton import skeleton_of
from mxfp8_plugin.checkpoint.source import PlainTensor, Source
from mxfp8_plugin.checkpoint.storage import is_kv_scale
from mxfp8_plugin.checkpoint.writer import Output


class Conversion:
    """The output of `mxfp8 quantize`: `outputs` lists the tensors to write.

    `chosen` names the matrices to quantize. Raises CheckpointError if transformers would silently
    load wrong values from that output.
    """

    def __init__(self, source: Source, chosen: Collection[str], dialect: str) -> None:
        self._manifest, self._chosen, self._dialect = source.plain, chosen, OUTPUT_DIALECTS[dialect]
        self._skeleton, self._declared = skeleton_of(source.plain.config), source.stored.dialect
        self._name = dialect
        self.outputs = [output for tensor in source.tensors for output in self._outputs(tensor)]
        self._quantized = [output for output in self.outputs if output.scale_name]
        if self._dialect.needs_linear_layers and (output := self._first_misread()):
            module = module_of(output.source.entry.name)
            leaf = served_as(module).rpartition(".")[2]
            other_way = f"pass --ignore {leaf}" if output.scale_name else f"quantize all {leaf}"
            raise CheckpointError(
                f"transformers would not load {output.source.entry} from the {dialect} dialect, "
                "and would go on with random or unscaled values. Use --dialect mxfp8, or "
                + other_way
            )

    def _outputs(self, tensor: PlainTensor) -> Iterator[Output]:
        name, shape, suffix = tensor.entry.name, tensor.entry.shape, self._dialect.scale_suffix
        if tensor.transposed:
            shape = shape[0], shape[2], shape[1]
        slices = expert_slices(name, shape)
        if name not in self._chosen:
            unstacks = self._manifest.facts.family.unstacked_by_transformers
            if not (slices and unstacks and self._dialect.needs_linear_layers) or tensor.is_stored:
                yield Output.plain(tensor)
                return
            for (name, _, _), part in zip(slices, tensor.parts, strict=True):
                entry = replace(tensor.entry, name=name, shape=(len(part.rows), shape[2]))
                yield Output.plain(PlainTensor(entry, [part], is_stored=False))
            return
        if not slices or not self._splits_stack(slices[0].name):
            yield Output(name, shape, tensor, tensor.parts, name + suffix)
            return
        for (name, _, _), part in zip(slices, tensor.parts, strict=True):
            yield Output(name, (len(part.rows), shape[2]), tensor, [part], name + suffix)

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
        if unstacks and (stack := next((o for o in self.outputs if o.is_transposed), None)):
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
        quantization, side_files = self._dialect.configs(self._contents)
        if self._has_stacks and "scale_fmt" in quantization:
            quantization |= STOPS_TRANSFORMERS
        return quantization, side_files

    @cached_property
    def _contents(self) -> Contents:
        declared, is_compressed_tensors = self._declared, self._dialect.needs_linear_layers
        scales = list(filter(is_kv_scale, self._manifest.entries))
        # transformers would make up the scales that compressed-tensors does not find by its names.
        is_found = not is_compressed_tensors or (
            bool(scales) and all(n.endswith(("attn.k_scale", "attn.v_scale")) for n in scales)
        )
        return Contents(
            self._kept_modules(),
            declared is not None and declared.fp8_kv_cache and is_found,
            declared is not None and declared.weight_only and is_compressed_tensors,
        )

    def notes(self) -> Iterator[str]:
        """What the source declares, and this dialect cannot."""
        if self._declared and self._declared.fp8_kv_cache and not self._contents.fp8_kv_cache:
            yield "the config no longer declares an FP8 KV cache: pass --kv-cache-dtype fp8_e4m3"
        if self._declared and self._declared.weight_only and not self._contents.weight_only:
            yield "the config no longer declares weight-only: serve with MXFP8_COMPUTE=weight-only"

    def engines(self) -> dict[str, str | None]:
        """For each engine, why it cannot load the output, or None if it can."""
        return {
            "SGLang with this plugin": None,
            "SGLang 0.5.23 alone": self._why_not_in_sglang(reads_compressed_tensors=False),
            "SGLang 1.0.1 alone": self._why_not_in_sglang(reads_compressed_tensors=True),
            "vLLM 0.36": self._why_not_in_vllm(),
            "transformers": self._why_not_in_transformers(),
        }

    def _why_not_in_sglang(self, reads_compressed_tensors: bool) -> str | None:
        if self._has_stacks:
            return "it does not load quantized stacks of experts, and may start without them"
        if self._name == "compressed-tensors":
            if not reads_compressed_tensors:
                return "it has no MXFP8 in this dialect"
            if self._has_experts or self._contents.weight_only:
                return "in this dialect it takes neither experts nor weight-only layers"
        if self._name == "modelopt" and any(map(in_tower, self._manifest.entries)):
            return (
                "its classes for models with a tower may not know this dialect's names for scales"
            )
        return None

    def _why_not_in_vllm(self) -> str | None:
        if self._name == "mxfp8":
            return "it knows this dialect's names for scales in MiniMax-M3 alone; use modelopt"
        return "it does not load quantized stacks of experts" if self._has_stacks else None

    def _why_not_in_transformers(self) -> str | None:
        if self._name == "modelopt":
            return "it does not know this dialect's names for scales"
        if self._has_stacks:
            return "it cannot dequantize stacks of experts"
        are_linear = self._manifest.facts.family.unstacked_by_transformers
        if self._has_experts and self._dialect.needs_linear_layers and not are_linear:
            return "it cannot apply this dialect's block scales to experts"
        return None

    @property
    def _has_experts(self) -> bool:
        return any(experts_of(module_of(output.name)) for output in self._quantized)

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
        # An engine may rename or fuse a tower's layers, so the whole tower is listed too.
        towers = set(filter(None, map(_tower_of, kept)))
        if not towers or self._name != "compressed-tensors":
            return sorted(kept | towers)
        # Here a name does not cover its submodules. And SGLang gives the language model's names a
        # prefix that its modules lack, but leaves patterns alone.
        patterns = [rf"re:{re.escape(tower)}\..*" for tower in towers]
        patterns += [f"re:{re.escape(n)}$" for n in kept if not in_tower(n) and not experts_of(n)]
        return sorted([*kept, *patterns])


def _tower_of(module: str) -> str | None:
    names = accumulate(module.split("."), lambda parent, part: f"{parent}.{part}")
    return next(filter(in_tower, names), None)
