"""Loads KV-cache scales, which many of SGLang's models would drop because of their names."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any

from sglang.srt.layers.radix_attention import RadixAttention
from torch import Tensor, nn

from mxfp8_plugin.checkpoint.layer_names import in_prediction_head, in_tower, layer_number
from mxfp8_plugin.checkpoint.storage import KV_SCALE

logger = logging.getLogger(__name__)

_ATTENTION = ("attn", "attn_mqa")  # what models call the layer that owns the cache


class KvScales:
    """Matches incoming scales to attention layers, by module name or else by layer number."""

    def __init__(self, model: nn.Module, config: Any, is_draft: bool) -> None:
        self._config = config  # the quantization config, from which SGLang takes the cache's type
        self.is_used = True  # until the cache is known to have 16 bits
        self.unapplied: list[str] = []  # scales of this rank's layers that found no parameter
        self._layers: dict[object, list[Any]] = {}
        self._numbers: set[int | None] = set()
        for name, layer in model.named_modules():
            if not isinstance(layer, RadixAttention) or in_tower(name):
                continue
            parent, _, leaf = name.rpartition(".")
            number = None if is_draft else layer_number(name)  # a draft numbers its layers from 0
            self._numbers.add(number)
            if leaf in _ATTENTION and "k_scale" in layer._parameters:
                for key in {parent, number} - {None}:
                    self._layers.setdefault(key, []).append(layer)

    def _parameters_for(self, name: str) -> list[Tensor]:
        match = KV_SCALE.fullmatch(name) if "scale" in name else None
        if match is None or in_tower(name):
            return []
        layers = self._layers.get(match[1], [])
        if (
            not layers
            and not in_prediction_head(name)
            and (number := layer_number(name)) is not None
        ):
            layers = self._layers.get(number, [])
            if len(layers) != 1 and number in self._numbers:
                self.unapplied.append(name)
        kinds = match[2] or match[3]
        return [getattr(layers[0], f"{kind}_scale") for kind in kinds] if len(layers) == 1 else []

    def take(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Load the KV-cache scales among these, and pass on the rest."""
        for name, tensor in weights:
            if not (parameters := self._parameters_for(name)):
                yield name, tensor
                continue
            value = _one_scale(name, tensor)
            for parameter in parameters if self.is_used else ():
                parameter.data.fill_(value)

    def check_unchanged(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        for name, tensor in weights:
            if any(p.item() != _one_scale(name, tensor) for p in self._parameters_for(name)):
                raise ValueError(
                    f"{name} changes, but this attention backend's CUDA graphs hold the old value; "
                    "update from disk with recapture_cuda_graph"
                )

    def settle_cache_type(self, model: Any, flag: str) -> None:
        """Decide whether the scales apply. Runs after the first load, before the cache is made."""
        if self.unapplied and flag.startswith("fp8"):
            raise ValueError(
                f"{self.unapplied[0]} is a KV-cache scale for which this model has no place, so "
                f"--kv-cache-dtype {flag} would run without it; drop that flag"
            )
        if self.unapplied and self._config.kv_cache_quant_algo is not None:
            logger.warning("The KV cache stays 16-bit: %s has no place here", self.unapplied[0])
            self._config.kv_cache_quant_algo = None
        declared = getattr(getattr(model, "quant_config", None), "kv_cache_quant_algo", None)
        if flag.startswith("fp8") or (flag == "auto" and declared):
            return
        # FlashInfer would multiply by the scales, though a 16-bit cache is not divided by them.
        self.is_used = False
        for layers in self._layers.values():
            for layer in layers:
                layer.k_scale_float = layer.v_scale_float = 1.0
                layer.k_scale.data.fill_(1.0)
                layer.v_scale.data.fill_(1.0)


def kv_scales_of(model: Any) -> KvScales:
    scales: KvScales = model.mxfp8_kv_scales
    return scales


def _one_scale(name: str, scales: Tensor) -> float:
    """SGLang keeps one scale per layer. Of per-head scales, the largest avoids any overflow."""
    smallest, largest = map(float, scales.float().aminmax()) if scales.numel() else (0.0, 0.0)
    if not 0 < smallest <= largest < float("inf"):
        bad = largest if smallest > 0 else smallest
        raise ValueError(f"{name} is {bad}, but a KV-cache scale must be positive")
    return largest
