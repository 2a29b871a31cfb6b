"""SGLang's table of quantization methods. Imports nothing of ours, so that it outlives a fault."""

from typing import Any

from sglang.srt.layers import quantization
from sglang.srt.layers.quantization.fp8 import Fp8Config


def claim(config_class: type) -> None:
    quantization.QUANTIZATION_METHODS["mxfp8"] = config_class
    quantization.CPU_QUANTIZATION_METHODS["mxfp8"] = config_class  # read instead on AMX hosts


def claim_with_refusal(reason: str) -> None:
    # SGLang swaps any class that is not an Fp8Config for its own.
    class RefusedMxfp8Config(Fp8Config):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            raise RuntimeError(reason)

        @classmethod
        def from_config(cls, config: Any) -> Any:
            raise RuntimeError(reason)

    claim(RefusedMxfp8Config)
