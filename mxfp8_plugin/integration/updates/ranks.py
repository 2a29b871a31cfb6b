"""The ranks that take an update together, and how they vote on it."""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

T = TypeVar("T")


class Vote(NamedTuple):
    failure: str | None
    unread: frozenset[str] = frozenset()  # tensors that the model's loading code skipped
    written: bool = False
    files: tuple[str, object] | None = None  # the rank's host, and its files' versions


@dataclass(frozen=True)
class RankScope:
    """The default is a model on one rank."""

    group: Any = None  # the process group that handles the request in step with this rank
    # False with pipeline stages or local DP shards: other ranks hold weights but cannot vote.
    whole_model: bool = True

    @property
    def size(self) -> int:
        return 1 if self.group is None else torch.distributed.get_world_size(self.group)

    def gather(self, own: T) -> list[T]:
        gathered = [own] * self.size
        if self.size > 1:
            torch.distributed.all_gather_object(gathered, own, group=self.group)
        return gathered

    def vote(self, own: Vote) -> Vote:
        """The first error of any rank, the names that no rank read, and whether any has written."""
        votes = self.gather(own)
        written = any(vote.written for vote in votes)
        errors = [(rank, vote.failure) for rank, vote in enumerate(votes) if vote.failure]
        if errors:
            rank, failure = errors[0]
            return Vote(
                failure if len(errors) == len(votes) else f"rank {rank}: {failure}", written=written
            )
        opened = {vote.files for vote in votes if vote.files}
        if len(opened) > len({host for host, _ in opened}):
            return Vote("the checkpoint's files were replaced while the ranks opened them")
        return Vote(None, frozenset.intersection(*(vote.unread for vote in votes)), written)
