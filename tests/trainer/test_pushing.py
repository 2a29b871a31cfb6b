import subprocess
import sys

import pytest
import torch

from mxfp8_plugin.trainer import quantize_weights
from support.updates import tensors_of


def quantized_names(tensors, **options):
    sent = dict(quantize_weights(tensors, **options))
    return {name for name, tensor in sent.items() if tensor.dtype == torch.float8_e4m3fn}


def test_projections_shrink_by_half_and_the_rest_pass_through(model):
    tensors = tensors_of(model)
    sent, names = dict(quantize_weights(tensors.items())), quantized_names(tensors)
    assert names == {name for name in tensors if name.endswith("_proj.weight")}
    for name, tensor in tensors.items():
        if name in names:
            assert (sent[name].nbytes + sent[f"{name}_scale_inv"].nbytes) * 64 == tensor.nbytes * 33
        else:
            assert torch.equal(sent[name], tensor)


@pytest.mark.parametrize("ignore", ["qkv_proj,experts", ["[qkv]_proj", "mlp.experts"]])
def test_layers_that_the_server_ignores_pass_through(model, ignore):
    assert {name.split(".")[-2] for name in quantized_names(tensors_of(model), ignore=ignore)} == {
        "o_proj"
    }


def test_so_do_layers_whose_shard_splits_a_block(model):
    assert not any("experts" in name for name in quantized_names(tensors_of(model), tp_size=8))


def test_a_diverged_weight_is_named():
    with pytest.raises(ValueError, match=r"layers\.0\.up_proj\.weight holds NaN"):
        list(quantize_weights({"layers.0.up_proj.weight": torch.full((32, 32), torch.nan)}))


def test_a_trainer_needs_no_sglang():
    code = "import sys, mxfp8_plugin.trainer; assert 'sglang' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
