"""SGLang's table of quantization methods. Imports nothing of ours, for refusal.py's sake."""

from sglang.srt.layers import quantization


def claim(config_class: type) -> None:
    quantization.QUANTIZATION_METHODS["mxfp8"] = config_class
    # Hosts with AMX read this table instead. A refusal has to work even if it is gone.
    getattr(quantization, "CPU_QUANTIZATION_METHODS", {})["mxfp8"] = config_class
