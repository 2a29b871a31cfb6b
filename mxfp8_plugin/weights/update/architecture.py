"""Records the model that the server started with, and checks that an update fits it."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from torch import Tensor

from mxfp8_plugin.checkpoint.arrangement import split_stack
from mxfp8_plugin.checkpoint.files import CheckpointError
from mxfp8_plugin.checkpoint.layer_names import in_tower, stacked_projections
from mxfp8_plugin.checkpoint.manifest import Manifest
from mxfp8_plugin.checkpoint.model_facts import EXPERT_COUNT_KEYS, ModelFacts, Stacks, text_part
from mxfp8_plugin.checkpoint.skeleton import skeleton_of
from mxfp8_plugin.checkpoint.storage import element_shape, is_four_bit
from mxfp8_plugin.checkpoint.stream import role_of

# A running server cannot change these config keys, and many of them affect no tensor's shape.
_FIXED = """
    model_type num_hidden_layers hidden_size intermediate_size moe_intermediate_size vocab_size
    num_attention_heads num_key_value_heads head_dim hidden_act hidden_activation rms_norm_eps
    layer_norm_eps partial_rotary_factor tie_word_embeddings attention_bias
    num_experts num_experts_per_tok norm_topk_prob routed_scaling_factor scoring_func
    n_group topk_group topk_method n_shared_experts swiglu_limit swiglu_alpha
    attention_multiplier embedding_multiplier residual_multiplier logits_scaling
"""
_SYNONYMS = dict.fromkeys(EXPERT_COUNT_KEYS, "num_experts")
# Tensors that a checkpoint may hold although the served model skips them.
_NEVER_READ = re.compile(r"rotary_emb\.|(^|\.)(mtp|nextn)|^lm_head\.weight$|_scale$|\.masked_bias$")
_LAYER = re.compile(r"(?:^|\.)(?:layers|h|blocks)\.(\d{1,9})\.")


def _rope_settings(rope: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    if "rope_theta" in rope:
        yield from ((f"{prefix}rope_type", "default"), (f"{prefix}factor", 1.0))
    for key, value in rope.items():
        if isinstance(value, Mapping):  # one for each type of layer
            yield from _rope_settings(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + ("rope_type" if key == "type" else key), value


def _fixed_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that an update must not change, normalized across transformers versions."""
    config = {**text_part(config), **config}
    settings = {_SYNONYMS.get(key, key): value for key, value in config.items()}
    fixed = {key: settings[key] for key in _FIXED.split() if settings.get(key) is not None}
    rope = config.get("rope_parameters") or config.get("rope_scaling")
    theta = {key: config[key] for key in ("rope_theta",) if config.get(key)}
    fixed.update(
        _rope_settings({**theta, **(rope if isinstance(rope, Mapping) else {})}, "RoPE's ")
    )
    if fixed.get("RoPE's rope_type") == "mrope":  # transformers saves this as "default"
        fixed["RoPE's rope_type"] = "default"
    return fixed


def _leaf(name: str) -> tuple[str, ...]:
    return tuple(name.split(".")[-2:])


@dataclass
class Architecture:
    """The config and tensor shapes that the server started with."""

    served: Mapping[str, Any] = field(default_factory=dict)  # the config, with overrides
    stored: Mapping[str, Any] = field(default_factory=dict)  # the config, as in config.json
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # by plain name
    four_bit: set[str] = field(default_factory=set)  # the weights stored in 4 bits
    parameters: set[str] = field(default_factory=set)  # their names in SGLang's model

    @classmethod
    def of(cls, served: Mapping[str, Any], manifest: Manifest | None) -> "Architecture":
        """Record what the start-up folder shows. With dummy weights that may be only a config."""
        if manifest is None:
            return cls(served)
        shapes = {name: entry.shape for name, entry in manifest.entries.items()} | manifest.shapes()
        four_bit = {
            m.name for m in manifest.matrices if m.quantized and is_four_bit(m.weight.dtype)
        }
        return cls(served, manifest.config, shapes, four_bit)

    @cached_property
    def config(self) -> Mapping[str, Any]:
        """The config from which to build transformers' model.

        This is config.json, because SGLang rewrites some settings. If an override changed the
        number of layers, it is the served config.
        """
        if not self.stored:
            return self.served
        depth = ModelFacts.of(self.served).depth or ModelFacts.of(self.stored).depth
        return self.stored if depth == self.depth else self.served

    @property
    def depth(self) -> int:
        """How many layers the checkpoint's model has, without those of a draft."""
        return ModelFacts.of(self.stored or self.served).depth

    @property
    def ties_head(self) -> bool:
        """Whether the output head shares the embedding's weight.

        If the config is silent or contradicts itself, the head is tied only if the checkpoint has
        none and transformers' model ties it.
        """
        if (ties := ModelFacts.of(self.served).ties_head) is not None:
            return ties
        if not self.shapes or any("lm_head" in name for name in self.shapes):
            return False
        skeleton = skeleton_of(self.config)
        return skeleton is not None and any("lm_head" in name for name in skeleton.tied)

    @property
    def experts_per_token(self) -> int | None:
        count = _fixed_settings(self.served).get("num_experts_per_tok")
        return count if isinstance(count, int) else None

    def check_config(self, config: Mapping[str, Any], file: Path) -> None:
        served, stored = _fixed_settings(self.served), _fixed_settings(self.stored)
        for key, value in _fixed_settings(config).items():
            known = [settings[key] for settings in (stored, served) if key in settings]
            if known and value not in known:
                raise CheckpointError(
                    f"{file} is of another architecture: {key} is {value!r}, "
                    f"but the server was started with {known[0]!r}"
                )

    def check_stacks(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Refuse a stack with the wrong number of experts.

        An expert-parallel trainer's shard would otherwise load as experts 0, 1 and so on.
        """
        experts = _fixed_settings(self.served).get("num_experts")
        for name, tensor in tensors:
            is_stack = tensor.ndim == 3 and stacked_projections(role_of(name, tensor)[0])
            if is_stack and experts and len(tensor) != experts:
                raise ValueError(
                    f"{name} stacks {len(tensor)} experts, but the model has {experts}"
                )

    def check_shapes(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        parts = ([item] if item[0] in self.shapes else split_stack(*item) for item in tensors)
        for name, tensor in chain.from_iterable(parts):
            self._check_shape(name, tuple(tensor.shape))

    def check_waiting(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Check the format and shape of weights whose scales have not arrived, and may never."""
        for name, tensor in weights:
            if is_four_bit(tensor.dtype) and name not in self.four_bit:
                raise ValueError(f"{name} is {tensor.dtype}, but was not loaded as 4-bit elements")
            self._check_shape(name, element_shape(tensor.dtype, tensor.shape))

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        expected = self.shapes.get(name, shape)
        if len(shape) == 3 and ModelFacts.of(self.served).family.stacks is not Stacks.PLAIN:
            shape, expected = tuple(sorted(shape)), tuple(sorted(expected))  # allows a transpose
        if shape != expected and (math.prod(shape) != 1 or expected not in ((), (1,))):
            raise ValueError(f"{name} is {list(shape)}, but the model needs {list(expected)}")

    def check_unread(
        self, unread: Collection[str], anything_read: bool, parameters: set[str]
    ) -> list[str]:
        """Check the tensors that the model skipped, which could silently leave stale weights.

        `parameters` are the model's current parameter names. Raises ValueError for a skipped tensor
        that seems meant for the model. Returns the harmless extras, such as a trainer's value head.
        """
        strays = sorted(self._unexpected(unread, renamed=not self.parameters <= parameters))
        leaves, has_tower = set(map(_leaf, parameters)), any(map(in_tower, parameters))
        for name in strays:
            meant = _LAYER.search(name) or _leaf(name) in leaves or not anything_read
            if has_tower if in_tower(name) else meant:
                more = f" (and {len(strays) - 1} more)" if len(strays) > 1 else ""
                raise ValueError(f"{name}{more} is no weight that the served model reads")
        return strays

    def _unexpected(self, unread: Collection[str], renamed: bool) -> Iterator[str]:
        """Yield the skipped tensors that the model is not known to skip.

        A name from the start-up checkpoint is normally excused. It is not if LoRA has `renamed` the
        parameters, since the model may then skip tensors that it loaded at start-up.
        """
        config = text_part(self.stored or self.served)
        layers = text_part(self.served).get("num_hidden_layers") or 0
        # Draft layers follow the model's own, and an override may have dropped some of those.
        unserved = range(layers, self.depth + (config.get("num_nextn_predict_layers") or 0))
        for name in unread:
            layer = _LAYER.search(name)
            known = (name in self.shapes and not renamed) or _NEVER_READ.search(name)
            if not known and not (layer and int(layer[1]) in unserved):
                yield name
