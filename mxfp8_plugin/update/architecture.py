"""What the server was started as, and whether an update is of that same model."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from mxfp8_plugin.checkpoint.files import CheckpointError
from mxfp8_plugin.checkpoint.manifest import read_manifest
from mxfp8_plugin.checkpoint.selection import in_tower

# A running server cannot change these, and many of them show in no tensor's shape.
_FIXED = """
    model_type num_hidden_layers hidden_size intermediate_size moe_intermediate_size vocab_size
    num_attention_heads num_key_value_heads head_dim hidden_act hidden_activation rms_norm_eps
    layer_norm_eps rope_theta partial_rotary_factor tie_word_embeddings attention_bias
    num_experts num_experts_per_tok norm_topk_prob routed_scaling_factor scoring_func
    attention_multiplier embedding_multiplier residual_multiplier logits_scaling
"""
_SYNONYMS = {"num_local_experts": "num_experts", "n_routed_experts": "num_experts"}
# Checkpoints hold these though no served model reads them.
_NEVER_READ = re.compile(r"rotary_emb\.|(^|\.)(mtp|nextn)|^lm_head\.weight$|_scale$|\.masked_bias$")
_LAYER = re.compile(r"(?:^|\.)(?:layers|h|blocks)\.(\d{1,9})\.")


def _text_part(config: Mapping[str, Any]) -> Mapping[str, Any]:
    text = config.get("text_config")
    return {**text, **config} if isinstance(text, Mapping) else config


def _fixed_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """In the same form, whichever version of transformers wrote them."""
    config = _text_part(config)
    settings = {_SYNONYMS.get(key, key): value for key, value in config.items()}
    rope = config.get("rope_parameters") or config.get("rope_scaling")
    rope = rope if isinstance(rope, Mapping) else {}
    settings.update({key: rope[key] for key in ("rope_theta",) if key in rope})
    fixed = {key: settings[key] for key in _FIXED.split() if settings.get(key) is not None}
    if "rope_theta" in fixed:
        fixed["RoPE scaling factor"] = rope.get("factor") or 1.0
    return fixed


@dataclass
class Architecture:
    served: Mapping[str, Any] = field(default_factory=dict)  # the config, with overrides
    stored: Mapping[str, Any] = field(default_factory=dict)  # as its file has it
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # by plain name

    @classmethod
    def read(cls, served: Mapping[str, Any], folder: Path | None) -> "Architecture":
        """As much as the folder tells: with dummy weights it may hold a config and no more."""
        if folder is None:
            return cls(served)
        manifest = read_manifest(folder)
        shapes = {name: entry.shape for name, entry in manifest.entries.items()}
        shapes.update({matrix.name: matrix.shape for matrix in manifest.matrices})
        return cls(served, manifest.config, shapes)

    def check_config(self, config: Mapping[str, Any], file: Path) -> None:
        served, stored = _fixed_settings(self.served), _fixed_settings(self.stored)
        for key, value in _fixed_settings(config).items():
            known = [settings[key] for settings in (stored, served) if key in settings]
            if known and value not in known:
                raise CheckpointError(
                    f"{file} is of another architecture: {key} is {value!r}, "
                    f"but the server was started with {known[0]!r}"
                )

    def check_shapes(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        for name, tensor in tensors:
            expected = self.shapes.get(name, tensor.shape)
            if tensor.shape != expected and (tensor.numel() != 1 or expected not in ((), (1,))):
                raise ValueError(
                    f"{name} is {list(tensor.shape)}, but the model needs {list(expected)}"
                )

    def check_unread(self, unread: Collection[str], anything_read: bool) -> list[str]:
        """Models skip names that they do not know, which leaves stale weights without a word.

        Raises ValueError for those that were meant for this model. Returns the ones that belong
        to some addition, such as a trainer's value head.
        """
        strays = sorted(self._unexpected(unread))
        for name in strays:
            if not anything_read or (_LAYER.search(name) and not in_tower(name)):
                more = f" (and {len(strays) - 1} more)" if len(strays) > 1 else ""
                raise ValueError(f"{name}{more} is no weight of the model that is served")
        return strays

    def _unexpected(self, unread: Collection[str]) -> Iterator[str]:
        if not unread:
            return
        config = _text_part(self.stored or self.served)
        layers = _text_part(self.served).get("num_hidden_layers") or 0
        # Draft layers follow the model's own, and an override may have dropped some of those.
        stored_layers = config.get("num_hidden_layers") or 0
        unserved = range(layers, stored_layers + (config.get("num_nextn_predict_layers") or 0))
        for name in unread:
            layer = _LAYER.search(name)
            known = name in self.shapes or _NEVER_READ.search(name)
            if not known and not (layer and int(layer[1]) in unserved):
                yield name
