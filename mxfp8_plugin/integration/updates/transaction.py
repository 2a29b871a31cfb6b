"""One update as all or nothing: every rank checks it, they vote, and only then do they write."""

import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from mxfp8_plugin.checkpoint.arrangement import split_stack
from mxfp8_plugin.checkpoint.completeness import missing_tensors, some
from mxfp8_plugin.checkpoint.mapped import MappedCheckpoint
from mxfp8_plugin.checkpoint.stream import WeightStream, held, plain_names
from mxfp8_plugin.checkpoint.transfer import WORK_SPACE_BYTES, host_threads
from mxfp8_plugin.integration.layers.heads import tables_staged
from mxfp8_plugin.integration.layers.kv_scales import kv_scales_of
from mxfp8_plugin.integration.layers.shapes import plain_layers_checked
from mxfp8_plugin.integration.updates.ranks import RankScope, Vote
from mxfp8_plugin.runtime.state import ModelState, state_of
from mxfp8_plugin.weights.update.constants import reset_vectors
from mxfp8_plugin.weights.update.derived import renewed_in_place
from mxfp8_plugin.weights.update.dry_run import (
    DryRun,
    NamedTensors,
    PackedGuard,
    check_fits,
    passed_dry_run,
)
from mxfp8_plugin.weights.update.writes import Writes

Load = Callable[[NamedTensors], Any]
R = TypeVar("R", bound=DryRun)


# Neither is an Exception, because SGLang catches those and then reloads the model or serves on.
class Refused(BaseException):
    """All ranks have agreed that a load failed, in its dry run or while it was written."""


class PartialUpdateError(BaseException):
    """A load failed on this rank, and ranks that cannot vote may have written it."""


class UpdateSource(Enum):
    DISK = auto()  # a checkpoint, which holds each weight together with its scales
    TENSORS = auto()  # pushed or broadcast tensors, whose scales may follow in a later request
    DIRECT = auto()  # this rank's own parameters, under the served model's names
    # IPC or a custom loader. Such code decides how often each rank loads, so ranks cannot wait for
    # each other to vote before a write.
    STREAMED = auto()


@dataclass
class Transaction:
    """One update request. SGLang's handler runs inside it, and its loads arrive at `load`."""

    target: Any  # the served model; any other model that the request loads is a draft
    source: UpdateSource = UpdateSource.TENSORS
    ranks: RankScope = field(default_factory=RankScope)
    kv_scales_are_fixed: bool = False  # whether CUDA graphs hold the KV-cache scales as constants
    checkpoint: MappedCheckpoint | None = None  # read in place of the tensors that SGLang supplies
    whole_folder: Path | None = None  # set if a config.json claims that the checkpoint is whole
    guard: PackedGuard | None = None  # watches a custom loader's own writes
    # The remaining fields describe the target, and are filled in as the request runs.
    written: bool = False  # on any rank, once they have voted
    sent: list[str] | None = None  # the tensors' names without their scales, if they were seen
    loaded: dict[str, Sequence[int]] = field(default_factory=dict)  # their shapes, once written
    writes: Writes = field(default_factory=Writes)
    is_complete: bool = False  # whether the last load was written to the end
    ignored: list[str] = field(default_factory=list)
    dequantized: list[str] = field(default_factory=list)
    rounded_twice: list[str] = field(default_factory=list)
    _given: set[str] = field(default_factory=set)
    _unread: set[str] = field(default_factory=set)
    _states: list[ModelState] = field(default_factory=list)

    @property
    def state(self) -> ModelState:
        return state_of(self.target)

    @property
    def streamed(self) -> bool:
        return self.source is UpdateSource.STREAMED

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Send every `load_weights` call in this context to `load`."""
        token = current_transaction.set(self)
        self._join(self.state)
        try:
            yield
        finally:
            current_transaction.reset(token)
            for state in self._states:
                state.in_transaction = False

    def _join(self, state: ModelState) -> None:
        if not state.in_transaction:
            state.in_transaction = True
            self._states.append(state)

    def close(self, failure: str | None) -> str | None:
        """Hold the last vote, and return the error if any rank has one."""
        return self._decide(failure, self.target)

    def load(self, model: Any, weights: Iterable[tuple[str, Tensor]], load: Load) -> Any:
        """Dry-run, vote and write. `load` is the model's own `load_weights`."""
        state, given = state_of(model), NamedTensors()
        self._join(state)
        stream, failure = state.stream.fork(), None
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
                    state.stream.note_refusal(given)
                    raise
                failure = describe(error)
            if not self.streamed and (failure := self._decide(failure, model)):
                state.stream.note_refusal(given)
                raise Refused(failure)
            # Ranks that cannot vote must agree on `written`, so they count tensors that they skip.
            writes = dry_run.writes.runs if self.ranks.whole_model else tensors
            self.written |= model is self.target and bool(writes)
            result = self._write(model, tensors, load)
        state.stream = stream
        if model is self.target:
            self.loaded.update((name, tensor.shape) for name, tensor in tensors)
            self.writes.update(dry_run.writes)
            self.dequantized += dry_run.dequantized
            self.rounded_twice += dry_run.rounded_twice
            self.is_complete = True
        return result

    def plain_tensors(self, model: Any, stream: WeightStream, given: NamedTensors) -> NamedTensors:
        """Pair weights with their scales, name them as a bf16 checkpoint would, and check them."""
        architecture = state_of(model).architecture
        if self.checkpoint is not None:
            stream.labels = self.checkpoint.manifest.labels()
        if self.source is UpdateSource.DIRECT:  # nothing is renamed, split or joined
            stream = WeightStream()
        else:
            architecture.check_stacks(given)
        tensors = stream.translate_all(given)
        if self.source in (UpdateSource.DISK, UpdateSource.DIRECT):
            stream.finish()
        if self.source is not UpdateSource.DIRECT:
            architecture.check_shapes([*tensors, *stream.waiting_parts()])
            architecture.check_waiting(stream.waiting_weights())
            # A tensor that waits for a partner is checked now, so that the right request fails.
            for name, tensor in (*stream.waiting_parts(), *stream.waiting_stacks()):
                check_fits(name, tensor, torch.float64)
        return tensors

    def note_reading(self, tensors: NamedTensors, dry_run: DryRun) -> None:
        self._given.update(name for name, _ in tensors)
        self._unread.update(dry_run.unread)

    @contextmanager
    def loading(self, model: Any) -> Iterator[None]:
        on_gpu = state_of(model).device.kind == "cuda"
        with (
            host_threads(self.ranks.size) if on_gpu else nullcontext(),
            self.guard.pause() if self.guard else nullcontext(),
            torch.no_grad(),
        ):
            yield

    def _check(self, model: Any, tensors: NamedTensors, load: Load) -> tuple[NamedTensors, DryRun]:
        state, claims = state_of(model), self.whole_folder is not None and model is self.target
        if self.kv_scales_are_fixed:
            kv_scales_of(model).check_unchanged(tensors)
        # Without a vote, each rank has to find the errors in the other ranks' shares by itself.
        if self.streamed or not self.ranks.whole_model:
            for name, tensor in tensors:
                check_fits(name, tensor, torch.float64)
            if claims:
                missing = missing_tensors(state.needs.config, shapes_of(tensors))
                self._refuse_if_lacking(some(missing.language_model))
        try:
            tensors, dry_run = run_dry(DryRun, model, tensors, load)
            # Run out of memory now, if at all. Torch's allocator caches this block for the write.
            if state.device.kind == "cuda" and dry_run.largest_piece:
                needed = dry_run.largest_piece + WORK_SPACE_BYTES
                torch.empty(needed, dtype=torch.uint8, device="cuda")
            if claims:
                gaps = dry_run.writes.gaps(model)
                self._refuse_if_lacking(state.needs.lacking(gaps, shapes_of(tensors), towers=False))
        except Exception as error:
            if not self.ranks.whole_model:
                raise PartialUpdateError(f"{error}, and the other ranks cannot be told") from error
            if self.checkpoint is not None:
                self.checkpoint.check_unchanged()  # an overwritten file is the better explanation
            raise
        if self.checkpoint is not None:
            self.checkpoint.check_unchanged()
        if model is self.target:
            self.note_reading(tensors, dry_run)
        # The model's loader edits some tensors in place, and the sender may share their memory.
        return [(n, t.clone() if n in dry_run.changed else t) for n, t in tensors], dry_run

    def _refuse_if_lacking(self, lacking: str | None) -> None:
        if lacking:
            raise ValueError(
                f"{self.whole_folder} lacks {lacking}. A folder with a config.json "
                "must hold the whole language model; leave that file out of a partial update"
            )

    def _decide(self, failure: str | None, model: Any) -> str | None:
        """Vote. A tensor is foreign to the model only if none of the target's ranks read it."""
        written = self.written or bool(self.guard and self.guard.writes.runs)
        files = (socket.gethostname(), self.checkpoint.versions) if self.checkpoint else None
        failure, unread, self.written, _ = self.ranks.vote(
            Vote(failure, frozenset(self._unread), written, files)
        )
        if failure is None and self.ranks.whole_model and model is self.target:
            try:
                self.ignored = state_of(model).architecture.check_unread(
                    unread, self._given != unread, {name for name, _ in model.named_parameters()}
                )
            except ValueError as error:
                return str(error)
        return failure

    def _write(self, model: Any, tensors: NamedTensors, load: Load) -> Any:
        on_gpu, token = state_of(model).device.kind == "cuda", passed_dry_run.set(True)
        result, failure = None, None
        try:
            if on_gpu:
                torch.cuda.synchronize()  # a forward pass may still run on another stream
            reset_vectors(model, state_of(model).initial_vectors)
            with tables_staged(model), renewed_in_place(model):
                result = load(tensors)
            if on_gpu:
                torch.cuda.synchronize()  # the sender reuses its memory once it has the reply
            if self.checkpoint is not None:
                self.checkpoint.check_unchanged()
        except Exception as error:
            if not self.ranks.whole_model:
                raise PartialUpdateError(describe(error)) from error
            if self.streamed:
                raise
            failure = describe(error)
        finally:
            passed_dry_run.reset(token)
        if not self.streamed:
            failure, _, self.written, _ = self.ranks.vote(Vote(failure, written=self.written))
            if failure:
                raise Refused(failure)
        return result


def shapes_of(tensors: NamedTensors) -> dict[str, Sequence[int]]:
    return {name: tensor.shape for name, tensor in tensors}


current_transaction: ContextVar[Transaction | None] = ContextVar("transaction", default=None)


def describe(error: BaseException) -> str:
    plain = isinstance(error, ValueError | Refused)
    return str(error) if plain and str(error) else f"{type(error).__name__}: {error}"


def run_dry(kind: type[R], model: Any, tensors: NamedTensors, load: Load) -> tuple[NamedTensors, R]:
    """Run `load` without writing. Also returns the tensors in the form that the model takes."""
    with plain_layers_checked(model, state_of(model).unpadded_sizes):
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
