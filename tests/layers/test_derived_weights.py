"""Tensors that a model computes from its weights, which an update must renew where they lie."""

import pytest
import torch

from support import more_models
from support.layers import differences, loaded_model, update
from support.updates import tensors_of


def checkpoints(name, folder):
    return [more_models.save(more_models.build(name, s), name, folder / str(s)) for s in (0, 1)]


def loaded(name, path):
    return loaded_model(path, quantization="mxfp8", **more_models.flags(name))


@pytest.fixture(autouse=True)
def buildable():
    with more_models.buildable():
        yield


def test_latent_attentions_matrices_stay_where_a_cuda_graph_reads_them(tmp_path):
    first, second = checkpoints("kimi_linear", tmp_path)
    with loaded("kimi_linear", second) as model:
        want = model.model.layers[1].self_attn
    with loaded("kimi_linear", first) as model:
        attention = model.model.layers[1].self_attn
        keys, values = attention.w_kc, attention.w_vc
        update(model, tensors_of(second))
    assert attention.w_kc is keys and attention.w_vc is values
    assert torch.equal(keys, want.w_kc) and torch.equal(values, want.w_vc)


@torch.no_grad()
def test_gemma_4s_router_takes_a_new_scale_after_it_has_run(tmp_path):
    paths = checkpoints("gemma4_moe", tmp_path)
    x = torch.randn(4, 128, generator=torch.Generator().manual_seed(0)).bfloat16()
    with loaded("gemma4_moe", paths[0]) as model:
        for seed, path in enumerate(paths):
            if seed:
                update(model, tensors_of(path))
            reference = more_models.build("gemma4_moe", seed).model.language_model
            got = model.language_model.layers[0].router(x).float().softmax(-1)
            assert torch.allclose(got, reference.layers[0].router(x.float())[0], rtol=2e-3)


def test_minimax_m3s_ignored_sparse_attention_takes_an_update(tmp_path, monkeypatch):
    monkeypatch.setenv("MXFP8_IGNORE", "self_attn")
    monkeypatch.setattr("sglang.srt.models.minimax_m3._is_cuda", True)  # where SGLang joins them
    first, second = checkpoints("minimax_m3_vl", tmp_path)
    with loaded("minimax_m3_vl", first) as model:
        update(model, tensors_of(second))
        assert differences(model, second) is None


def test_comparing_follows_a_loader_that_reads_back_parts_of_a_weight(tmp_path):
    """DeepSeek-V4's reorders the position embedding of each compressor."""
    first, second = checkpoints("deepseek_v4", tmp_path)
    with loaded("deepseek_v4", first) as model:
        assert differences(model, first) is None
        update(model, tensors_of(second))
        assert differences(model, second) is None
        model.model.layers[1].self_attn.compressor.ape.data[-1, 0] += 1
        assert differences(model, second).endswith(" in layers.1.attn.compressor.ape")
