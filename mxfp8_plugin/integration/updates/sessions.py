"""Keeps the ledger of a model's updates, so that none leaves a mixture of two versions serving.

All ranks call these functions in step. They vote only while a refused tensor is outstanding, so an
accepted update pays for one collective alone, which counts the weights that it left unchanged.
"""

from collections.abc import Iterable
from functools import partial

from mxfp8_plugin.checkpoint.completeness import missing_tensors, some
from mxfp8_plugin.checkpoint.layer_names import in_tower
from mxfp8_plugin.checkpoint.storage import is_kv_scale
from mxfp8_plugin.integration.updates.ranks import Vote
from mxfp8_plugin.integration.updates.transaction import Transaction
from mxfp8_plugin.runtime.state import ModelState
from mxfp8_plugin.weights.update.ledger import EVERYTHING, pieces

NOTHING_CHANGED = "No weight was changed"
MIXED = "The weights are a mixture of two versions, and requests get an error until that is mended"


def _pieces(state: ModelState, names: Iterable[str]) -> list[str]:
    arrangement = state.stream.arrangement
    stored = (stored for name in names for stored in arrangement.checkpoint_names(name))
    return [piece for name in stored for piece in pieces(name, arrangement.facts.experts)]


def _is_of_tower(state: ModelState, name: str) -> bool:
    return in_tower(name) and name in state.architecture.shapes


def record(transaction: Transaction, failure: str | None) -> None:
    """Enter a finished request in the ledger, after the ranks have voted on it."""
    state = transaction.state
    ledger = state.ledger
    if not ledger.in_session:
        ledger.begin()
    ledger.written |= transaction.written
    ledger.writes.update(transaction.writes)
    if transaction.guard is not None:
        ledger.writes.update(transaction.guard.writes)
    ledger.accepted.update(transaction.loaded)
    if ledger.owed:
        ledger.accept(_pieces(state, transaction.loaded))
    # Outside a session, a load that was written whole or not at all leaves nothing owed.
    is_partial = transaction.written and (transaction.streamed or not transaction.is_complete)
    if failure is not None and (ledger.in_session or is_partial):
        unknown = transaction.streamed or transaction.sent is None
        names = [EVERYTHING] if unknown else _pieces(state, transaction.sent or ())
        ledger.refuse(dict.fromkeys(names, failure))
        _agree(transaction, may_lift=False)
    elif failure is None and transaction.whole_folder is not None:
        ledger.start_again(partial(_is_of_tower, state))
        if ledger.debt is not None:
            _agree(transaction, may_lift=True)
    elif ledger.debt is not None:
        _agree(transaction, may_lift=not ledger.in_session)


def end(transaction: Transaction, unfinished: dict[str, str]) -> str | None:
    """End the session and return its error, if any. `unfinished` tensors never got a partner."""
    state = transaction.state
    for name, failure in unfinished.items():
        state.ledger.refuse(dict.fromkeys(_pieces(state, [name]), failure))
    _agree(transaction, may_lift=True)
    state.ledger.in_session = False
    if state.ledger.debt is None:
        return None
    return f"{state.ledger.debt}. {MIXED if state.ledger.mixture else NOTHING_CHANGED}"


def _agree(transaction: Transaction, may_lift: bool) -> None:
    """Vote on what is outstanding, and on whether the weights mix two versions.

    Requests are turned away as soon as they do. Only the end of an update (`may_lift`) undoes that.
    """
    state = transaction.state
    ledger = state.ledger
    stored = set(_pieces(state, state.architecture.shapes)) if ledger.owed else set()

    def is_weight(name: str) -> bool:
        return name in stored or name in ledger.accepted or in_tower(name) or is_kv_scale(name)

    ledger.forgive_misnamed(is_weight)
    is_whole = may_lift and bool(ledger.accepted) and _has_all(transaction)
    if all(transaction.ranks.gather(is_whole)):
        ledger.note_whole_model(is_weight, partial(_is_of_tower, state))
    ledger.debt, _, ledger.written, _ = transaction.ranks.vote(
        Vote(ledger.own_debt(), written=ledger.written)
    )
    if ledger.debt is not None and ledger.written:
        ledger.mixture = ledger.debt
    elif may_lift:
        ledger.mixture = None


def _has_all(transaction: Transaction) -> bool:
    """Whether the current update has written the whole language model, and so settles any debt."""
    model = transaction.target
    ledger, needs = transaction.state.ledger, transaction.state.needs
    if ledger.debt is None:
        return False
    if not transaction.ranks.whole_model:  # no vote, so go by the names, which all ranks see
        return not missing_tensors(needs.config, ledger.accepted).language_model
    return needs.lacking(ledger.writes.gaps(model), ledger.accepted, towers=False) is None


def what_was_kept(transaction: Transaction) -> str:
    """A sentence on the parameters that the current update has not written, if there are any."""
    model = transaction.target
    state = transaction.state
    gaps = [gap for gap in state.ledger.writes.gaps(model) if gap.name not in state.needs.unused]
    if transaction.whole_folder is not None:
        gaps = [gap for gap in gaps if in_tower(gap.name)]
    own = [gap.name for gap in gaps], sum(gap.unwritten for gap in gaps)
    sizes = (p.numel() for n, p in model.named_parameters() if not n.endswith("_mxfp8"))
    names, kept, total = zip(*transaction.ranks.gather((*own, sum(sizes))), strict=True)
    if not sum(kept):
        return ""
    where = some(list(dict.fromkeys(name for listed in names for name in listed)))
    stage = "" if transaction.ranks.whole_model else " on this rank"
    share = max(sum(kept) / sum(total), 0.001)
    return f" {share:.1%} of the weights{stage} kept their old values, in {where}."
