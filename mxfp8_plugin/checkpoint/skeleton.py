"""Builds transformers' model on the meta device, to learn which tensors a config requires.

transformers 5 renames and stacks some of a checkpoint's tensors as it loads them, and `Skeleton`
translates the names in both directions. Only classes built into transformers are used, so no code
from a checkpoint runs.
"""

import copy
import json
import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch

from mxfp8_plugin.checkpoint.model_facts import ModelFacts

logger = logging.getLogger(__name__)

_MAX_LAYERS = 1024
_QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")  # the last: MLX
# transformers' conversion operations that only split a tensor evenly, by rows or by experts.
_SPLITTING_OPS = {"Chunk", "SplitModulelist"}


class _Renaming:
    """Applies transformers' weight conversions to names, in the loading or saving direction."""

    def __init__(self, transforms: list[Any], reverse: bool) -> None:
        self._reverse = reverse
        self._converters = [t for t in transforms if getattr(t, "operations", None)]
        self._renamings = [t for t in transforms if not getattr(t, "operations", None)]
        self._by_pattern = {p: c for c in self._converters for p in c.source_patterns}

    def __call__(self, name: str) -> tuple[list[str], Any, str | None]:
        """The new names, and the converter and source pattern that matched, or None for both."""
        from transformers.core_model_loading import rename_source_key

        first, pattern = rename_source_key(
            name, self._renamings, self._converters, reverse=self._reverse
        )
        if (converter := self._by_pattern.get(pattern)) is None:
            return [first], None, None
        targets = converter.target_patterns
        return [first.replace(targets[0], target) for target in targets], converter, pattern


class Skeleton:
    """The names, shapes and ties of a transformers model's tensors."""

    def __init__(self, model: Any) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping

        self.shapes = {name: tuple(t.shape) for name, t in model.state_dict().items()}
        self.linear_layers = [n for n, m in model.named_modules() if isinstance(m, torch.nn.Linear)]
        self.tied: dict[str, str] = dict(model.all_tied_weights_keys)
        self.optional_patterns = sorted(model._keys_to_ignore_on_load_missing or ())
        self._prefix = f"{model.base_model_prefix}."
        self._loading = _Renaming(get_model_conversion_mapping(model), False)
        saved = get_model_conversion_mapping(model, add_legacy=False)[::-1]
        # transformers skips prefix changes when it saves a model that it did not load from files.
        usual = [t for t in saved if type(t).__name__ != "PrefixChange"]
        self._saving = [
            _Renaming([t.reverse_transform() for t in transforms], True)
            for transforms in (usual, saved)
        ]

    def loaded_into(self, name: str) -> tuple[list[str], str | None, int]:
        """Where transformers loads a stored tensor.

        Returns the names of the model's tensors that it goes into (empty if none), the source
        pattern that it matched, and the number of source patterns that those tensors need.
        """
        names, converter, pattern = self._loading(name)
        for candidates in (
            names,
            [self._prefix + name for name in names],
            [name.removeprefix(self._prefix) for name in names],
        ):
            if candidates[0] in self.shapes:
                return candidates, pattern, len(converter.source_patterns) if converter else 1
        return [name] if name in self.shapes else [], None, 1

    def saved_as(self, name: str) -> list[list[str]]:
        """The alternative namings of a model's tensor in checkpoints, the usual one first.

        A naming has several names if the tensor is split into that many parts by rows, and a `*`
        for the expert's index if it is split by experts. Namings that need any other change to the
        values, such as a transpose, are left out.
        """
        ways = []
        for saving in self._saving:
            names, converter, _ = saving(name)
            if converter is None or (
                len(converter.source_patterns) == 1
                and {type(op).__name__ for op in converter.operations} <= _SPLITTING_OPS
            ):
                ways.append(names)
        return ways


def skeleton_of(config: Mapping[str, Any]) -> Skeleton | None:
    """The config's skeleton, or None if transformers cannot build the model."""
    if ModelFacts.of(config).depth > _MAX_LAYERS:
        return None
    return _build(json.dumps(without_quantization(config), default=str))


def without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    plain = {key: copy.deepcopy(v) for key, v in config.items() if key not in _QUANTIZATION_KEYS}
    if isinstance(text_config := plain.get("text_config"), Mapping):
        plain["text_config"] = without_quantization(text_config)
    return plain


@contextmanager
def _quietly() -> Iterator[None]:
    library = logging.getLogger("transformers")
    level = library.level
    library.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        library.setLevel(level)


def _with_floats(value: dict[str, Any]) -> Any:
    """A JSON object hook that restores Inf and NaN, which transformers writes as objects."""
    special = {"Infinity": math.inf, "-Infinity": -math.inf, "NaN": math.nan}
    return special.get(str(value.get("__float__")), value)


@lru_cache(maxsize=4)
def _build(config_text: str) -> Skeleton | None:
    config = json.loads(config_text, object_hook=_with_floats)
    if not config.get("architectures"):
        return None
    import transformers  # imported late, because it takes seconds

    try:
        model_class = getattr(transformers, config["architectures"][0])
        if not issubclass(model_class, transformers.PreTrainedModel):
            return None
        if model_class.config_class.model_type != config.get("model_type"):
            return None
        with _quietly(), torch.device("meta"):
            # Eager implementations keep a config from naming hub kernels to download.
            model = model_class._from_config(
                model_class.config_class.from_dict(config),
                attn_implementation="eager",
                experts_implementation="eager",
            )
            return Skeleton(model)
    except Exception as error:  # transformers lacks the class, or rejects the config
        logger.debug("transformers cannot build this model: %r", error)
        return None
