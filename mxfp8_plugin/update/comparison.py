"""Whether the live weights are those of a checkpoint: a rehearsal that compares what it skips."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from mxfp8_plugin.transfer import row_chunks
from mxfp8_plugin.update.rehearsal import NamedTensors, Rehearsal, memory_of
from mxfp8_plugin.weights import LiveWeight, first_gap


class Comparison(Rehearsal):
    def __init__(self, model: nn.Module, tensors: NamedTensors) -> None:
        super().__init__(model, tensors)
        self.different: list[str] = []
        self._plain_seen: set[int] = set()
        self._rows_seen: dict[int, list[range]] = defaultdict(list)

    def packed_write(self, live: LiveWeight, name: str, rows: range, values: Tensor) -> None:
        self._rows_seen[memory_of(live.storage().data)].append(rows)
        if not live.holds(name, rows, values):
            self.different.append(self._note_read([values]) or name)

    def _plain_write(self, name: str, target: Tensor, values: Tensor) -> None:
        self._plain_seen.add(memory_of(target))
        if values.shape != target.shape or target.ndim == 0:
            target, values = target.reshape(-1), values.reshape(-1)
        for rows in row_chunks(len(target), target[:1].numel(), target.device):
            if not torch.equal(target[rows], torch.empty_like(target[rows]).copy_(values[rows])):
                self.different.append(name)
                return

    def _keeps(self, memory: int) -> bool:
        return memory in self._names

    def absent(self) -> list[str]:
        """The parameters that the checkpoint does not give in full, single numbers aside."""

        def given(parameter: Tensor) -> bool:
            memory = memory_of(parameter)
            if memory not in self._packed:
                return memory in self._plain_seen or parameter.numel() <= 1
            is_scales = vars(parameter)["mxfp8_packed"] == "scales"
            return is_scales or first_gap(self._rows_seen[memory]) == parameter.shape[:-1].numel()

        return [name for name, p in self._model.named_parameters() if not given(p)]
