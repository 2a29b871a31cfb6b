"""Public helpers for RL trainers. They need torch and Triton, but not SGLang."""

from mxfp8_plugin.trainer.preparing import FakeQuantization, fake_quantize
from mxfp8_plugin.trainer.pushing import quantize_weights
from mxfp8_plugin.trainer.rounding import fake_quantize_weight

__all__ = ["FakeQuantization", "fake_quantize", "fake_quantize_weight", "quantize_weights"]
