"""One update as all or nothing: every rank checks it, they vote, and only then do they write."""

import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from mxfp8_plugin.checkpoint.arrangement import split_stack
from mxfp8_plugin.checkpoint.completeness import missing_tensors, some
from mxfp8_plugin.checkpoint.mapped import MappedCheckpoint
from mxfp8_plugin.checkpoint.stream import WeightStream, held, plain_names
from mxfp8_plugin.checkpoint.transfer import WORK_SPACE_BYTES, host_threads
from mxfp8_plugin.integration.layers.heads import tables_staged
from mxfp8_plugin.integration.layers.shapes import plain_layers_checked
from mxfp8_plugin.weights.update.comparison import Comparison
from mxfp8_plugin.weights.update.dry_run import (
    DryRun,
    NamedTensors,
    PackedGuard,
    check_fits,
    passed_dry_run,
)
from mxfp8_plugin.weights.update.writes import Writes

Load = Callable[[NamedTensors], Any]
T = TypeVar("T")
R = TypeVar("R", bound=DryRun)


# Neither is an Exception, because SGLang would answer one by reloading, or by serving on.
class Refused(BaseException):
    """Every rank has agreed that the load failed: in its rehearsal, or else as it was written."""


class PartialUpdateError(BaseException):
    """This rank's weights may not be those of the other ranks, which cannot be told."""


class Vote(NamedTuple):
    failure: str | None
    unread: frozenset[str] = frozenset()
    written: bool = False
    files: tuple[str, object] | None = None  # a host, and which files a rank there has opened


@dataclass
class Transaction:
    """What one request to the server has to say about the loads that it causes."""

    target: Any  # the model that answers; any other is a draft
    group: Any = None  # the ranks that run the request in step with this one
    whole_model: bool = True  # whether those ranks hold all of the model between them
    # Somebody else's code decides how often to load, so ranks cannot wait for each other.
    streamed: bool = False
    self_contained: bool = False  # no weight may be left waiting for its scales
    sharded: bool = False  # the tensors are this rank's parameters, not a checkpoint's
    kv_scales_are_fixed: bool = False
    checkpoint: MappedCheckpoint | None = None  # read in place of what SGLang would
    whole_folder: Path | None = None  # set if the tensors come from beside a config.json
    guard: PackedGuard | None = None
    # The rest is about the target, and is filled in as the request runs.
    written: bool = False  # on any rank, once they have voted
    sent: list[str] | None = None  # the plain names of the tensors, if they were seen
    loaded: dict[str, Sequence[int]] = field(default_factory=dict)  # their shapes, once written
    writes: Writes = field(default_factory=Writes)
    is_complete: bool = False  # whether its last load was written to the end
    ignored: list[str] = field(default_factory=list)
    dequantized: list[str] = field(default_factory=list)
    _given: set[str] = field(default_factory=set)
    _unread: set[str] = field(default_factory=set)

    @property
    def ranks(self) -> int:
        return 1 if self.group is None else torch.distributed.get_world_size(self.group)

    def gather(self, own: T) -> list[T]:
        everyones = [own] * self.ranks
        if self.ranks > 1:
            torch.distributed.all_gather_object(everyones, own, group=self.group)
        return everyones

    def vote(self, own: Vote) -> Vote:
        """The first fault of any rank, the names that no rank read, and whether any has written."""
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

    def close(self, failure: str | None) -> str | None:
        """The last vote. Returns the fault, if any rank has one."""
        return self._decide(failure, self.target)

    def load(self, model: Any, weights: Iterable[tuple[str, Tensor]], load: Load) -> Any:
        """`load` is the model's own code. It is given the tensors of the unquantized model."""
        config, given = model.mxfp8_config, NamedTensors()
        stream, failure = config.stream.fork(), None
        with self.loading(model):
            try:
                given = held(weights) if self.checkpoint is None else self.checkpoint.tensors()
                if model is self.target:
                    self.sent, self.is_complete = list(plain_names(given)), False
                tensors, dry_run = self._check(
                    model, self.plain_tensors(model, stream, given), load
                )
            except Exception as error:
                if self.streamed:
                    config.stream.note_refusal(given)
                    raise
                failure = describe(error)
            if not self.streamed and (failure := self._decide(failure, model)):
                config.stream.note_refusal(given)
                raise Refused(failure)
            # Ranks that cannot vote must still agree, so they count another rank's tensors too.
            writes = dry_run.writes.runs if self.whole_model else tensors
            self.written |= model is self.target and bool(writes)
            result = self._write(model, tensors, load)
        config.stream = stream
        if model is self.target:
            self.loaded.update((name, tensor.shape) for name, tensor in tensors)
            self.writes.update(dry_run.writes)
            self.dequantized += dry_run.dequantized
            self.is_complete = True
        return result

    def plain_tensors(self, model: Any, stream: WeightStream, given: NamedTensors) -> NamedTensors:
        architecture = model.mxfp8_config.architecture
        if self.checkpoint is not None:
            stream.labels = self.checkpoint.manifest.labels()
        if self.sharded:  # these are the served parameters, under their own names
            stream = WeightStream()
        else:
            architecture.check_stacks(given)
        tensors = stream.translate_all(given)
        if self.self_contained:
            stream.finish()
        if not self.sharded:
            architecture.check_shapes([*tensors, *stream.waiting_parts()])
            architecture.check_waiting(stream.waiting_weights())
            for name, tensor in stream.waiting_parts():  # or its partner's call would be blamed
                check_fits(name, tensor, torch.float64)
        return tensors

    def note_reading(self, tensors: NamedTensors, dry_run: DryRun) -> None:
        self._given.update(name for name, _ in tensors)
        self._unread.update(dry_run.unread)

    @contextmanager
    def loading(self, model: Any) -> Iterator[None]:
        on_gpu = model.mxfp8_config.device.kind == "cuda"
        with (
            host_threads(self.ranks) if on_gpu else nullcontext(),
            self.guard.pause() if self.guard else nullcontext(),
            torch.no_grad(),
        ):
            yield

    def _check(self, model: Any, tensors: NamedTensors, load: Load) -> tuple[NamedTensors, DryRun]:
        config, claims = model.mxfp8_config, self.whole_folder is not None and model is self.target
        if self.kv_scales_are_fixed:
            config.kv_scales.check_unchanged(tensors)
        if self.streamed or not self.whole_model:  # a fault in another rank's share counts too
            for name, tensor in tensors:
                check_fits(name, tensor, torch.float64)
            if claims:
                missing = missing_tensors(config.needs.config, _shapes(tensors))
                self._refuse_if_lacking(some(missing.language_model))
        try:
            tensors, dry_run = run_dry(DryRun, model, tensors, load)
            # Run out of memory now, if at all: the allocator keeps this for the real load.
            if config.device.kind == "cuda" and dry_run.largest_piece:
                needed = dry_run.largest_piece + WORK_SPACE_BYTES
                torch.empty(needed, dtype=torch.uint8, device="cuda")
            if claims:
                gaps = dry_run.writes.gaps(model)
                self._refuse_if_lacking(config.needs.lacking(gaps, _shapes(tensors), towers=False))
        except Exception as error:
            if not self.whole_model:
                raise PartialUpdateError(f"{error}, and the other ranks cannot be told") from error
            if self.checkpoint is not None:
                self.checkpoint.check_unchanged()  # which would be the cause
            raise
        if self.checkpoint is not None:
            self.checkpoint.check_unchanged()
        if model is self.target:
            self.note_reading(tensors, dry_run)
        # The sender may share this memory.
        return [(n, t.clone() if n in dry_run.changed else t) for n, t in tensors], dry_run

    def _refuse_if_lacking(self, lacking: str | None) -> None:
        if lacking:
            raise ValueError(
                f"{self.whole_folder} lacks {lacking}. A folder with a config.json "
                "must hold the whole language model; leave that file out of a partial update"
            )

    def _decide(self, failure: str | None, model: Any) -> str | None:
        """Only the target's ranks, all together, know that nobody read a tensor."""
        written = self.written or bool(self.guard and self.guard.writes.runs)
        files = (socket.gethostname(), self.checkpoint.versions) if self.checkpoint else None
        failure, unread, self.written, _ = self.vote(
            Vote(failure, frozenset(self._unread), written, files)
        )
        if failure is None and self.whole_model and model is self.target:
            try:
                self.ignored = model.mxfp8_config.architecture.check_unread(
                    unread, self._given != unread, {name for name, _ in model.named_parameters()}
                )
            except ValueError as error:
                return str(error)
        return failure

    def _write(self, model: Any, tensors: NamedTensors, load: Load) -> Any:
        on_gpu, token = model.mxfp8_config.device.kind == "cuda", passed_dry_run.set(True)
        result, failure = None, None
        try:
            if on_gpu:
                torch.cuda.synchronize()  # a forward pass may still run on another stream
            with tables_staged(model):
                result = load(tensors)
            if on_gpu:
                torch.cuda.synchronize()  # the sender reuses its memory once it has the reply
            if self.checkpoint is not None:
                self.checkpoint.check_unchanged()
        except Exception as error:
            if not self.whole_model:
                raise PartialUpdateError(describe(error)) from error
            if self.streamed:
                raise
            failure = describe(error)
        finally:
            passed_dry_run.reset(token)
        if not self.streamed:
            failure, _, self.written, _ = self.vote(Vote(failure, written=self.written))
            if failure:
                raise Refused(failure)
        return result


def _shapes(tensors: NamedTensors) -> dict[str, Sequence[int]]:
    return {name: tensor.shape for name, tensor in tensors}


current_transaction: ContextVar[Transaction | None] = ContextVar("transaction", default=None)


def describe(error: BaseException) -> str:
    plain = isinstance(error, ValueError | Refused)
    return str(error) if plain and str(error) else f"{type(error).__name__}: {error}"


def run_dry(kind: type[R], model: Any, tensors: NamedTensors, load: Load) -> tuple[NamedTensors, R]:
    """Also returns the tensors, in the form in which the model takes them."""
    with plain_layers_checked(model, model.mxfp8_config.unpadded_sizes):
        dry_run = kind(model, tensors)
        dry_run.run(load)
        # transformers holds experts in stacks, which most of SGLang's models skip.
        split = [
            part
            for name, tensor in tensors
            for part in (split_stack(name, tensor) if name in dry_run.unread else [(name, tensor)])
        ]
        if [name for name, _ in split] != [name for name, _ in tensors]:
            tensors, dry_run = split, kind(model, split)
            dry_run.run(load)
    return tensors, dry_run


def compare(transaction: Transaction, checkpoint: MappedCheckpoint) -> None:
    """Raise ValueError unless this rank holds what loading the whole checkpoint would give it."""
    model, folder = transaction.target, checkpoint.manifest.folder
    if not transaction.whole_model:
        raise ValueError("weights cannot be compared across pipeline stages or local DP shards")
    model.mxfp8_config.architecture.check_config(checkpoint.manifest.config, folder / "config.json")
    transaction.checkpoint, transaction.self_contained = checkpoint, True
    stream = WeightStream(model.mxfp8_config.stream.arrangement)
    with transaction.loading(model):
        tensors = transaction.plain_tensors(model, stream, checkpoint.tensors())
        tensors, comparison = run_dry(Comparison, model, tensors, model.mxfp8_load_plain)
    checkpoint.check_unchanged()
    transaction.note_reading(tensors, comparison)
    if different := list(dict.fromkeys(comparison.different)):
        raise ValueError(f"the live weights differ from {folder} in {some(different)}")
    gaps = comparison.writes.gaps(model)
    lacking = model.mxfp8_config.needs.lacking(gaps, _shapes(tensors), towers=True)
    if lacking := lacking or some(comparison.absent_scales()):
        raise ValueError(f"the live weights agree with {folder}, but it lacks {lacking}")
