"""Tracks what updates have written, and which refused tensors have not been sent again."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from mxfp8_plugin.checkpoint.completeness import some
from mxfp8_plugin.checkpoint.layer_names import expert_slices, stacked_projections
from mxfp8_plugin.weights.update.writes import Writes

# The key in `Ledger.owed` for a refused call whose tensor names are unknown. Only an update of the
# whole language model clears it.
EVERYTHING = ""

_Test = Callable[[str], bool]


def pieces(name: str, experts: int) -> list[str]:
    """Expand a stack's name, or a name with `*`, into per-expert names.

    A refused stack can then be made good by per-expert weights, and the other way round.
    """
    if "*" in name:
        return [name.replace("*", str(expert)) for expert in range(experts)]
    if not experts or stacked_projections(name) is None:
        return [name]
    return [part.name for part in expert_slices(name, (experts, 2, 1)) or ()]


@dataclass
class Ledger:
    """One rank's record of updates. An update is a session, or one request outside a session.

    A tensor is "owed" from when it is refused until it is sent again and accepted. If something is
    owed and something was written, the weights are a mixture of two versions and must not serve.
    """

    in_session: bool = False
    written: bool = False  # whether anything was written since the weights were of one version
    owed: dict[str, str] = field(default_factory=dict)  # the error for each owed tensor
    # Two messages that all ranks have agreed on. `debt` describes what is owed. `mixture` is set to
    # it when the weights become mixed, and requests are refused until it is cleared.
    debt: str | None = None
    mixture: str | None = None
    # These fields cover only the current update.
    writes: Writes = field(default_factory=Writes)
    accepted: dict[str, Sequence[int]] = field(default_factory=dict)
    _refused_now: set[str] = field(default_factory=set)

    def begin(self) -> None:
        """Start an update. Owed tensors carry over only if the weights are mixed."""
        if self.mixture is None:
            self.written, self.owed, self.debt = False, {}, None
        self.writes, self.accepted, self._refused_now = Writes(), {}, set()

    def refuse(self, errors: Mapping[str, str]) -> None:
        self.owed.update(errors)
        self._refused_now.update(errors)

    def accept(self, names: Iterable[str]) -> None:
        for name in names if self.owed else ():
            self.owed.pop(name, None)
            self._refused_now.discard(name)

    def forgive_misnamed(self, is_weight: _Test) -> None:
        """Clear a tensor that was refused for a prefix such as `module.` and resent without it."""
        for name in [name for name in self.owed if name and not is_weight(name)]:
            parts = name.split(".")
            if any(".".join(parts[start:]) in self.accepted for start in range(1, len(parts))):
                del self.owed[name]

    def note_whole_model(self, is_weight: _Test, is_of_tower: _Test) -> None:
        """Record that the current update has written the whole language model.

        Only tower tensors, and weights that this same update had refused, are still owed.
        """
        self.owed = {
            name: failure
            for name, failure in self.owed.items()
            if is_of_tower(name) or (name in self._refused_now and is_weight(name))
        }

    def start_again(self, is_of_tower: _Test) -> None:
        """Record that a whole checkpoint was loaded. Only tower tensors can still be owed."""
        self.owed = {name: failure for name, failure in self.owed.items() if is_of_tower(name)}
        self.written = bool(self.owed)

    def own_debt(self) -> str | None:
        """A message on what this rank is owed, or None if nothing is."""
        if not self.owed:
            return None
        if EVERYTHING in self.owed:
            return f"{self.owed[EVERYTHING]}. The whole model has not come since"
        names = list(self.owed)
        return f"{self.owed[names[0]]}. These have not come since: {some(names)}"
