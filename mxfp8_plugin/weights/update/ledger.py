"""What a series of updates has written, and what was refused and has not come again."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from mxfp8_plugin.checkpoint.completeness import some
from mxfp8_plugin.checkpoint.layer_names import expert_slices, stacked_projections
from mxfp8_plugin.weights.update.writes import Writes

# The key for a call whose tensors are not known. Only the whole model makes up for it.
EVERYTHING = ""

_Test = Callable[[str], bool]


def pieces(name: str, experts: int) -> list[str]:
    """The same names for a tensor whether experts come one by one or in a stack."""
    if "*" in name:
        return [name.replace("*", str(expert)) for expert in range(experts)]
    if not experts or stacked_projections(name) is None:
        return [name]
    return [part.name for part in expert_slices(name, (experts, 2, 1)) or ()]


@dataclass
class Ledger:
    """One rank's account. An update is a session, or one request outside any."""

    in_session: bool = False
    written: bool = False  # since the weights were last all of one version
    owed: dict[str, str] = field(default_factory=dict)  # why each tensor was refused
    # All ranks have agreed on these two: what is owed, and if that leaves a mixture, the same.
    debt: str | None = None
    mixture: str | None = None
    # Of the current update alone:
    writes: Writes = field(default_factory=Writes)
    accepted: dict[str, Sequence[int]] = field(default_factory=dict)
    _refused_now: set[str] = field(default_factory=set)

    def begin(self) -> None:
        """Start an update. A debt outlives the last one only if that left a mixture."""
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
        """A tensor that was refused for a wrapper's prefix comes again without it."""
        for name in [name for name in self.owed if name and not is_weight(name)]:
            parts = name.split(".")
            if any(".".join(parts[start:]) in self.accepted for start in range(1, len(parts))):
                del self.owed[name]

    def note_whole_model(self, is_weight: _Test, is_of_tower: _Test) -> None:
        """This update has written all of the language model, so it owes only what it refused."""
        self.owed = {
            name: failure
            for name, failure in self.owed.items()
            if is_of_tower(name) or (name in self._refused_now and is_weight(name))
        }

    def start_again(self, is_of_tower: _Test) -> None:
        """A whole checkpoint has replaced the language model, and all that was written before."""
        self.owed = {name: failure for name, failure in self.owed.items() if is_of_tower(name)}
        self.written = bool(self.owed)

    def own_debt(self) -> str | None:
        if not self.owed:
            return None
        if EVERYTHING in self.owed:
            return f"{self.owed[EVERYTHING]}. The whole model has not come since"
        names = list(self.owed)
        return f"{self.owed[names[0]]}. These have not come since: {some(names)}"
