"""Files that release 0.1.0 wrote still open, with the same values.

`saved/` holds that release's output. Never regenerate it with newer code. Each folder is
`mxfp8 quantize --dialect NAME` of a one-layer Qwen3-MoE whose matrices are `values(name, shape)`
and whose experts are stacked. `tensors.pt` is a `torch.save` of `q` and `fold(q)`, where `q` is
`quantize(values("q", (4, 64)))`.
"""

import math
import zlib
from pathlib import Path

import pytest
import torch

from mxfp8_kernels import FoldedTensor, MXTensor
from mxfp8_plugin.checkpoint.arrangement import split_stack
from mxfp8_plugin.checkpoint.manifest import read_manifest

SAVED = Path(__file__).with_name("saved")
QUANTIZED = {
    "model.layers.0.self_attn.q_proj.weight": (64, 32),
    "model.layers.0.self_attn.k_proj.weight": (16, 32),
    "model.layers.0.self_attn.v_proj.weight": (16, 32),
    "model.layers.0.self_attn.o_proj.weight": (32, 64),
    "model.layers.0.mlp.experts.gate_up_proj": (2, 64, 32),
    "model.layers.0.mlp.experts.down_proj": (2, 32, 32),
}


def values(name, shape):
    """Exact in MXFP8, with varied block scales, and independent of torch's random generator."""
    index = torch.arange(math.prod(shape)) + zlib.crc32(name.encode()) % 1000 * 32
    elements = index * index % 1009 % 31 - 15
    return (elements * 2.0 ** (index // 32 % 5 - 10)).view(shape)


def by_expert(tensors):
    return {part: value for name, whole in tensors for part, value in split_stack(name, whole)}


@pytest.mark.parametrize("dialect", ["mxfp8", "modelopt", "compressed-tensors"])
def test_converted_checkpoints(mxfp8, dialect):
    report = mxfp8("inspect", SAVED / dialect)
    assert (report["dialect"], report["faults"], report["notes"]) == (dialect, [], [])
    matrices = read_manifest(SAVED / dialect).matrices
    got = by_expert((m.name, m.read().float()) for m in matrices if m.quantized)
    want = by_expert((name, values(name, shape)) for name, shape in QUANTIZED.items())
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_pickled_tensors():
    with torch.serialization.safe_globals([MXTensor, FoldedTensor]):
        saved = torch.load(SAVED / "tensors.pt")
    assert [type(tensor) for tensor in saved] == [MXTensor, FoldedTensor]
    for tensor in saved:
        assert torch.equal(tensor.dequantize(), values("q", (4, 64)))
