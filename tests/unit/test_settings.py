import pytest

from mxfp8_plugin.checkpoint import layer_names
from mxfp8_plugin.policy.rules import Layer, Policy, Reason
from mxfp8_plugin.runtime.settings import read_settings

QKV, MLP, EXPERTS = (
    "model.layers.1.self_attn.qkv_proj",
    "model.layers.1.mlp",
    "model.layers.1.mlp.experts",
)


def left_out(patterns, name):
    parts = (
        layer_names.expert_parts(name, 2) if name == EXPERTS else layer_names.linear_parts(name, {})
    )
    policy = Policy(ignore=read_settings({"MXFP8_IGNORE": patterns}).ignore)
    return policy.decide(Layer(name, parts)).reason is Reason.IGNORED


@pytest.mark.parametrize(
    ("patterns", "name", "expected"),
    [
        ("", QKV, False),
        ("qkv_proj", QKV, True),
        ("*.q_proj, *.k_proj ,*.v_proj,", QKV, True),
        ("model.layers.1.", QKV, True),
        ("layers.1", "model.layers.11.mlp.down_proj", False),
        ("layers.[01].self_attn", QKV, True),
        ("mlp.gate", f"{MLP}.gate_up_proj", False),
        ("*mlp.gate", f"{MLP}.gate_up_proj", False),
        ("proj", f"{MLP}.down_proj", False),
        ("mlp.down_proj.weight", f"{MLP}.down_proj", True),
        (r"re:model\.layers\.\d{1,2}\.mlp,lm_head", f"{MLP}.down_proj", True),
        ("re:mlp", f"{MLP}.down_proj", False),
        ("experts", EXPERTS, True),
        ("experts.0,experts.1", EXPERTS, True),
        ("w1,w2,w3", EXPERTS, True),
        ("mlp.down_proj", EXPERTS, False),
    ],
)
def test_patterns(patterns, name, expected):
    assert left_out(patterns, name) == expected


@pytest.mark.parametrize(
    ("patterns", "name", "message"),
    [
        ("*.q_proj", QKV, "q_proj is ignored but .*k_proj is not"),
        ("experts.0", EXPERTS, "experts.0.gate_proj is ignored but .*experts.1.gate_proj is not"),
    ],
)
def test_part_of_a_fused_layer_is_an_error(patterns, name, message):
    with pytest.raises(ValueError, match=message):
        left_out(patterns, name)


def test_values_are_checked(caplog):
    assert read_settings({"MXFP8_COMPUTE": " Weight-Only\r"}).compute == "weight-only"
    with pytest.raises(ValueError, match=r"MXFP8_COMPUTE='fast'.*exact, folded, weight-only"):
        read_settings({"MXFP8_COMPUTE": "fast"})
    with pytest.raises(ValueError, match=r"MXFP8_IGNORE: 're:\('"):
        read_settings({"MXFP8_IGNORE": "re:("})
    read_settings({"MXFP8_COMPUT": "exact"})
    assert "MXFP8_COMPUT is not a setting" in caplog.text
