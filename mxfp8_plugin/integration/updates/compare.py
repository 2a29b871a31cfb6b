"""`/weights_checker` with the action `compare:PATH`, which is a dry run that reads the weights."""

from mxfp8_plugin.checkpoint.completeness import some
from mxfp8_plugin.checkpoint.mapped import MappedCheckpoint
from mxfp8_plugin.checkpoint.stream import WeightStream
from mxfp8_plugin.integration.updates.transaction import Transaction, run_dry, shapes_of
from mxfp8_plugin.weights.update.comparison import Comparison


def compare(transaction: Transaction, checkpoint: MappedCheckpoint) -> None:
    """Raise ValueError unless this rank holds what loading the whole checkpoint would give it."""
    model, state, folder = transaction.target, transaction.state, checkpoint.manifest.folder
    if not transaction.ranks.whole_model:
        raise ValueError("weights cannot be compared across pipeline stages or local DP shards")
    state.architecture.check_config(checkpoint.manifest.config, folder / "config.json")
    transaction.checkpoint = checkpoint
    stream = WeightStream(state.stream.arrangement)
    with transaction.loading(model):
        tensors = transaction.plain_tensors(model, stream, checkpoint.tensors())
        tensors, comparison = run_dry(Comparison, model, tensors, state.load_plain)
    checkpoint.check_unchanged()
    transaction.note_reading(tensors, comparison)
    if different := list(dict.fromkeys(comparison.different)):
        raise ValueError(f"the live weights differ from {folder} in {some(different)}")
    gaps = comparison.writes.gaps(model)
    lacking = state.needs.lacking(gaps, shapes_of(tensors), towers=True)
    if lacking := lacking or some(comparison.absent_scales()):
        raise ValueError(f"the live weights agree with {folder}, but it lacks {lacking}")
