"""Valid checkpoints that differ from a plain causal language model, and unusual hosts."""

from support.dialects import edit_tensors


def without(folder, *words):
    def drop(tensors):
        for name in [name for name in tensors if any(word in name for word in words)]:
            del tensors[name]

    edit_tensors(folder, drop)


def test_an_embedding_model_needs_no_head(mxfp8, source, tmp_path):
    """Such checkpoints keep the architecture and the untied head of their base model's config."""
    without(source, "lm_head")
    assert "lacks lm_head.weight" in mxfp8("inspect", source, status=1)["faults"][0]
    (source / "modules.json").write_text("[]")
    (note,) = mxfp8("quantize", source, tmp_path / "out")["notes"]
    assert "lm_head.weight" in note and mxfp8("inspect", tmp_path / "out")["faults"] == []
    without(source, "model.norm")
    assert "model.norm.weight" in mxfp8("inspect", source, status=1)["faults"][0]
