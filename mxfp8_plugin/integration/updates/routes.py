"""The scheduler's handlers of weight requests, each run as a transaction."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial, wraps
from typing import Any

import torch
from sglang.srt.managers import io_struct

from mxfp8_plugin.checkpoint import files
from mxfp8_plugin.checkpoint.completeness import some
from mxfp8_plugin.checkpoint.mapped import MappedCheckpoint
from mxfp8_plugin.checkpoint.stream import WeightStream
from mxfp8_plugin.integration import compat
from mxfp8_plugin.integration.contract.check import why_off
from mxfp8_plugin.integration.contract.table import Feature
from mxfp8_plugin.integration.monitoring import metrics
from mxfp8_plugin.integration.updates import sessions
from mxfp8_plugin.integration.updates.compare import compare
from mxfp8_plugin.integration.updates.ranks import RankScope
from mxfp8_plugin.integration.updates.transaction import (
    PartialUpdateError,
    Refused,
    Transaction,
    UpdateSource,
    describe,
)
from mxfp8_plugin.runtime.state import ModelState, is_mxfp8, state_of
from mxfp8_plugin.weights.update import constants
from mxfp8_plugin.weights.update.dry_run import PackedGuard

logger = logging.getLogger(__name__)

Handler = Callable[..., Any]  # SGLang's, which takes the manager and a request
Route = Callable[..., Any]  # ours, which takes that handler first

_COMPARE = "compare:"
# Load formats that mean safetensors files. A request without one inherits the server's, which is
# "dummy" in many RL set-ups.
_SAFETENSORS_FORMATS = (
    *(None, "auto", "dummy", "safetensors"),
    *("fastsafetensors", "instanttensor", "runai_streamer"),
)
_OTHER_DISK_FORMATS = ("mistral", "pt", "npcache")


def _model(manager: Any) -> Any:
    return manager.tp_worker.model_runner.model


def _only_for_mxfp8(route: Route) -> Route:
    @wraps(route)
    def wrapper(original: Handler, manager: Any, *args: Any, **kwargs: Any) -> Any:
        handle = partial(route, original) if is_mxfp8(_model(manager)) else original
        return handle(manager, *args, **kwargs)

    return wrapper


def _counted(name: str) -> Callable[[Route], Route]:
    """Count the route's requests, and their time, in /metrics."""

    def decorate(route: Route) -> Route:
        @wraps(route)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            began = time.perf_counter()
            reply = route(*args, **kwargs)
            metrics.count_update(name, bool(reply.success), time.perf_counter() - began)
            return reply

        return wrapper

    return decorate


@_only_for_mxfp8
def refuse(original: Handler, manager: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    """Replaces each handler when this SGLang's update code is not what the contract expects."""
    reply_type = getattr(io_struct, type(request).__name__.replace("ReqInput", "ReqOutput"))
    return reply_type(success=False, message=why_off(Feature.UPDATES))


def _begin(manager: Any, source: UpdateSource = UpdateSource.TENSORS) -> Transaction:
    parallel, runner = compat.get("get_parallel")(), manager.tp_worker.model_runner
    in_step = not parallel.enable_dp_attention_local_control_broadcast
    return Transaction(
        runner.model,
        source,
        RankScope(manager.tp_cpu_group if in_step else None, in_step and parallel.pp_size == 1),
        # FlashAttention 3 reads the scales from memory. Other backends take them as Python floats.
        kv_scales_are_fixed=runner.kv_cache_dtype.itemsize == 1
        and runner.device == "cuda"
        and compat.get("get_exec")().kernel.attention_backend != "fa3",
    )


def _check_resident(manager: Any) -> None:
    if "weights" in manager.offload_tags and manager.memory_saver_adapter.enabled:
        raise ValueError("the weights' memory is released; call resume_memory_occupation first")


def _transact(
    manager: Any, transaction: Transaction, reply_type: Any, handle: Callable[[], Any]
) -> Any:
    """Run SGLang's handler inside the transaction, and return its reply or a refusal."""
    reply = None
    try:
        _check_resident(manager)
        with transaction.opened():
            reply = handle()
        # SGLang can fail a request after a good load, for example if it cannot flush its cache.
        loaded = reply.success or (transaction.is_complete and not transaction.streamed)
        failure = transaction.close(None if loaded else reply.message)
    except Refused as refusal:
        failure = str(refusal)
    except PartialUpdateError as error:
        raise RuntimeError(f"stopping, because an update failed half way: {error}") from error
    except Exception as error:
        if transaction.written and not transaction.streamed:
            raise
        failure = transaction.close(describe(error))
    sessions.record(transaction, failure)
    # SGLang 0.5.23 would go on answering a known image with the old tower's features.
    if transaction.written and (features := compat.get("image_features").embedding_cache):
        features.clear()
    ledger = transaction.state.ledger
    if failure is None and (ledger.in_session or ledger.mixture is None):
        assert reply is not None
        reply.message = reply.message.removesuffix(".") + "." + _remarks(transaction)
        return reply
    if transaction.written:
        manager.flush_cache()
    if failure is None:
        message = f"This update was written, but an earlier one was refused: {ledger.debt}"
    elif not transaction.written:
        message = f"{failure}. {sessions.NOTHING_CHANGED}{' by this call' * ledger.written}"
    else:
        message = f"{failure}. Part of this update was written"
    message += f". {sessions.MIXED}" * (ledger.mixture is not None)
    logger.error("Update refused: %s", message)
    return reply_type(success=False, message=message)


def _remarks(transaction: Transaction) -> str:
    """Sentences for the reply to an accepted update, on what its sender may not have intended."""
    strays = transaction.checkpoint.manifest.strays if transaction.checkpoint else []
    lists = {
        "Not part of the model": transaction.ignored,
        "Not part of the checkpoint, and not read": [path.name for path in strays],
        "Sent quantized, but served in 16 bits": list(dict.fromkeys(transaction.dequantized)),
        "Rounded a second time, from block FP8": list(dict.fromkeys(transaction.rounded_twice)),
    }
    remarks = "".join(f" {what}: {some(names)}." for what, names in lists.items() if names)
    return remarks + sessions.what_was_kept(transaction)


def _open(transaction: Transaction, request: Any) -> MappedCheckpoint | None:
    """Map the request's safetensors files. Returns None for formats that SGLang has to read."""
    if request.load_format not in (*_SAFETENSORS_FORMATS, *_OTHER_DISK_FORMATS):
        raise ValueError(f"mxfp8 cannot update with load_format {request.load_format!r}; use auto")
    folder = files.locate(request.model_path)
    if (config_file := folder / "config.json").exists():
        architecture = transaction.state.architecture
        architecture.check_config(files.read_json(config_file), config_file)
        transaction.whole_folder = folder
    if request.load_format in _OTHER_DISK_FORMATS:
        return None
    request.load_format = "auto"
    pickled = any(folder.glob("*.bin")) or any(folder.glob("*.pt"))
    return None if pickled and not any(folder.glob("*.safetensors")) else MappedCheckpoint(folder)


@contextmanager
def _own_stream(state: ModelState) -> Iterator[None]:
    """Keep a checkpoint's tensors from pairing with pushed ones that still wait for a partner."""
    pushed, state.stream = state.stream, WeightStream(state.stream.arrangement)
    try:
        yield
    finally:
        state.stream = pushed


@_only_for_mxfp8
@_counted("disk")
def from_disk(original: Handler, manager: Any, request: Any) -> Any:
    transaction = _begin(manager, UpdateSource.DISK)
    model_config = manager.tp_worker.model_runner.model_config
    transaction.kv_scales_are_fixed &= not request.recapture_cuda_graph
    served_path = model_config.model_path

    def handle() -> Any:
        transaction.checkpoint = _open(transaction, request)
        with _own_stream(transaction.state):
            return original(manager, request)

    try:
        return _transact(manager, transaction, io_struct.UpdateWeightFromDiskReqOutput, handle)
    finally:
        if transaction.checkpoint is not None:
            transaction.checkpoint.close()
        if not transaction.is_complete:  # SGLang records the new path before it loads
            model_config.model_path = served_path


@_only_for_mxfp8
@_counted("tensor")
def from_tensor(original: Handler, manager: Any, request: Any) -> Any:
    if request.load_format in manager.tp_worker.model_runner.weight_updater.custom_weight_loaders:
        transaction = _begin(manager, UpdateSource.STREAMED)
        transaction.guard = PackedGuard(transaction.target)
    else:
        is_direct = request.load_format == "direct"
        transaction = _begin(manager, UpdateSource.DIRECT if is_direct else UpdateSource.TENSORS)

    def handle() -> Any:
        if transaction.guard:  # such a loader may write without calling `load_weights`
            constants.reset_vectors(transaction.target, transaction.state.initial_vectors)
        try:
            with transaction.guard or nullcontext():
                return original(manager, request)
        except Exception:
            if transaction.streamed and transaction.ranks.size > 1:
                # The other ranks wait in a barrier at the end of SGLang's handler.
                torch.distributed.barrier(transaction.ranks.group)
            raise

    return _transact(manager, transaction, io_struct.UpdateWeightsFromTensorReqOutput, handle)


@_only_for_mxfp8
@_counted("distributed")
def from_distributed(original: Handler, manager: Any, request: Any) -> Any:
    reply_type = io_struct.UpdateWeightsFromDistributedReqOutput
    return _transact(manager, _begin(manager), reply_type, partial(original, manager, request))


def receive_weights(original: Callable[..., Any], updater: Any, dtypes: Any, **rest: Any) -> Any:
    """Gloo has no 8-bit floats, so over Gloo the sender broadcasts them as uint8."""
    group = compat.update_group(updater, rest["group_name"])
    if group is None or torch.distributed.get_backend(group) != "gloo":
        return original(updater, dtypes=dtypes, **rest)
    wanted = [getattr(torch, dtype) if isinstance(dtype, str) else dtype for dtype in dtypes]
    as_sent = [torch.uint8 if dtype.itemsize == 1 else dtype for dtype in wanted]
    received = original(updater, dtypes=as_sent, **rest)
    return [(name, t.view(dtype)) for (name, t), dtype in zip(received, wanted, strict=True)]


@_only_for_mxfp8
@_counted("ipc")
def from_ipc(original: Handler, manager: Any, request: Any) -> Any:
    transaction = _begin(manager, UpdateSource.STREAMED)

    def handle() -> Any:
        with _own_stream(transaction.state):
            reply = original(manager, request)
            if reply.success:
                transaction.state.stream.finish()
        return reply

    return _transact(manager, transaction, io_struct.UpdateWeightsFromIPCReqOutput, handle)


@_only_for_mxfp8
def begin_update(original: Handler, manager: Any, request: Any) -> Any:
    reply = original(manager, request)
    if reply.success:
        ledger = state_of(_model(manager)).ledger
        ledger.begin()
        ledger.in_session = True
    return reply


@_only_for_mxfp8
@_counted("session")
def end_update(original: Handler, manager: Any, request: Any) -> Any:
    """End the session even if it failed. An exception here would stop the server."""
    if not state_of(_model(manager)).ledger.in_session:
        return original(manager, request)
    try:
        _check_resident(manager)
    except ValueError as error:
        return io_struct.EndWeightUpdateReqOutput(success=False, message=str(error))
    unfinished: dict[str, str] = {}
    for _, runner in compat.get("updated_runners")(manager):
        if is_mxfp8(runner.model):
            unfinished |= state_of(runner.model).stream.unfinished()
            state_of(runner.model).stream.discard_waiting()
    reply, transaction = original(manager, request), _begin(manager)
    if failure := sessions.end(transaction, unfinished):
        logger.error("Update session failed: %s", failure)
        return io_struct.EndWeightUpdateReqOutput(success=False, message=failure)
    reply.message = f"{reply.message}.{sessions.what_was_kept(transaction)}"
    return reply


@_only_for_mxfp8
def release_memory(original: Handler, manager: Any, request: Any) -> Any:
    # Without the memory saver nothing is lost, and updates go on, which a backup would undo.
    if not manager.memory_saver_adapter.enabled or "weights" in manager.offload_tags:
        return original(manager, request)
    backup = constants.back_up(_model(manager))
    reply = original(manager, request)
    if "weights" in manager.offload_tags:  # SGLang may have refused, or released other memory
        state_of(_model(manager)).backup = backup
    return reply


@_only_for_mxfp8
def resume_memory(original: Handler, manager: Any, request: Any) -> Any:
    reply = original(manager, request)
    if "weights" not in manager.offload_tags:
        state = state_of(_model(manager))
        constants.restore(state.backup)
        state.backup = []
    return reply


def _differences(manager: Any, path: str) -> str | None:
    """How the live weights differ from a checkpoint's, on any rank."""
    transaction = _begin(manager, UpdateSource.DISK)
    try:
        _check_resident(manager)
        with closing(MappedCheckpoint(files.locate(path))) as checkpoint:
            compare(transaction, checkpoint)
        failure = None
    except Exception as error:
        failure = describe(error)
    return transaction.close(failure)


@_only_for_mxfp8
def check_weights(original: Handler, manager: Any, request: Any) -> Any:
    if not request.action.startswith(_COMPARE):
        return original(manager, request)
    path = request.action.removeprefix(_COMPARE)
    failure = _differences(manager, path)
    message = failure or f"The live weights are those of {path}."
    return io_struct.CheckWeightsReqOutput(success=failure is None, message=message)
