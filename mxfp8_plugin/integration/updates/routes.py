"""The scheduler's handlers of weight requests, each run as a transaction."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from sglang.srt.managers import io_struct

from mxfp8_plugin.checkpoint import files
from mxfp8_plugin.checkpoint.completeness import some
from mxfp8_plugin.checkpoint.mapped import MappedCheckpoint
from mxfp8_plugin.checkpoint.stream import WeightStream
from mxfp8_plugin.integration import compat
from mxfp8_plugin.integration.layers import kv_scales
from mxfp8_plugin.integration.updates import sessions
from mxfp8_plugin.integration.updates.transaction import (
    PartialUpdateError,
    Refused,
    Transaction,
    compare,
    current_transaction,
    describe,
)
from mxfp8_plugin.weights.update.dry_run import PackedGuard

logger = logging.getLogger(__name__)

Handler = Callable[[Any, Any], Any]

_COMPARE = "compare:"
# Ways to read a folder's safetensors. A request that names none has the server's, maybe "dummy".
_SAFETENSORS_FORMATS = (
    *(None, "auto", "dummy", "safetensors"),
    *("fastsafetensors", "instanttensor", "runai_streamer"),
)
_OTHER_DISK_FORMATS = ("mistral", "pt", "npcache")


def install() -> None:
    """Before the scheduler binds its handlers, which it does once the model is loaded."""
    routes = {
        "from_disk": _from_disk,
        "from_tensor": _from_tensor,
        "from_distributed": _from_distributed,
        "from_ipc": _from_ipc,
        "begin_update": _begin_update,
        "end_update": _end_update,
        "resume_memory": _resume_memory,
        "check_weights": _check_weights,
    }
    for name, route in routes.items():
        compat.wrap(name, partial(_if_ours, route))
    compat.wrap("receive_weights", _receive_weights)


def _model(manager: Any) -> Any:
    return manager.tp_worker.model_runner.model


def _if_ours(route: Callable[..., Any], original: Handler, manager: Any, request: Any) -> Any:
    if not hasattr(_model(manager), "mxfp8_config"):
        return original(manager, request)
    return route(original, manager, request)


def _begin(manager: Any) -> Transaction:
    parallel, runner = compat.get("get_parallel")(), manager.tp_worker.model_runner
    in_step = not parallel.enable_dp_attention_local_control_broadcast
    return Transaction(
        runner.model,
        manager.tp_cpu_group if in_step else None,
        whole_model=in_step and parallel.pp_size == 1,
        # FlashAttention reads the scales from memory. The others pass them as numbers.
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
    """`handle()`'s reply, or a refusal. Every rank votes until one vote fails, or all are done."""
    token, reply = current_transaction.set(transaction), None
    try:
        _check_resident(manager)
        reply = handle()
        # SGLang also fails a request after its load, as when it cannot flush its cache.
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
    finally:
        current_transaction.reset(token)
    sessions.record(transaction, failure)
    ledger = transaction.target.mxfp8_config.ledger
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
    """What the sender of an update that was accepted may not have meant."""
    strays = transaction.checkpoint.manifest.strays if transaction.checkpoint else []
    lists = {
        "Not part of the model": transaction.ignored,
        "Not part of the checkpoint, and not read": [path.name for path in strays],
        "Sent quantized, but served in 16 bits": list(dict.fromkeys(transaction.dequantized)),
    }
    remarks = "".join(f" {what}: {some(names)}." for what, names in lists.items() if names)
    return remarks + sessions.what_was_kept(transaction)


def _open(transaction: Transaction, request: Any) -> MappedCheckpoint | None:
    """None leaves the reading to SGLang."""
    if request.load_format not in (*_SAFETENSORS_FORMATS, *_OTHER_DISK_FORMATS):
        raise ValueError(f"mxfp8 cannot update with load_format {request.load_format!r}; use auto")
    folder = files.locate(request.model_path)
    if (config_file := folder / "config.json").exists():
        architecture = transaction.target.mxfp8_config.architecture
        architecture.check_config(files.read_json(config_file), config_file)
        transaction.whole_folder = folder
    if request.load_format in _OTHER_DISK_FORMATS:
        return None
    request.load_format = "auto"
    pickled = any(folder.glob("*.bin")) or any(folder.glob("*.pt"))
    return None if pickled and not any(folder.glob("*.safetensors")) else MappedCheckpoint(folder)


@contextmanager
def _pushed_halves_set_aside(model: Any) -> Iterator[None]:
    """A checkpoint pairs its own weights and scales. What waits from a push goes on waiting."""
    config = model.mxfp8_config
    pushed, config.stream = config.stream, WeightStream(config.stream.arrangement)
    try:
        yield
    finally:
        config.stream = pushed


def _from_disk(original: Handler, manager: Any, request: Any) -> Any:
    transaction, model_config = _begin(manager), manager.tp_worker.model_runner.model_config
    transaction.kv_scales_are_fixed &= not request.recapture_cuda_graph
    transaction.self_contained, served_path = True, model_config.model_path

    def handle() -> Any:
        transaction.checkpoint = _open(transaction, request)
        with _pushed_halves_set_aside(transaction.target):
            return original(manager, request)

    try:
        return _transact(manager, transaction, io_struct.UpdateWeightFromDiskReqOutput, handle)
    finally:
        if transaction.checkpoint is not None:
            transaction.checkpoint.close()
        if not transaction.is_complete:  # SGLang records the new path before it loads
            model_config.model_path = served_path


def _from_tensor(original: Handler, manager: Any, request: Any) -> Any:
    transaction = _begin(manager)
    transaction.sharded = transaction.self_contained = request.load_format == "direct"
    if request.load_format in manager.tp_worker.model_runner.weight_updater.custom_weight_loaders:
        transaction.streamed, transaction.guard = True, PackedGuard(transaction.target)

    def handle() -> Any:
        try:
            with transaction.guard or nullcontext():
                return original(manager, request)
        except Exception:
            if transaction.streamed and transaction.ranks > 1:
                torch.distributed.barrier(transaction.group)  # where SGLang's other ranks wait
            raise

    return _transact(manager, transaction, io_struct.UpdateWeightsFromTensorReqOutput, handle)


def _from_distributed(original: Handler, manager: Any, request: Any) -> Any:
    reply_type = io_struct.UpdateWeightsFromDistributedReqOutput
    return _transact(manager, _begin(manager), reply_type, partial(original, manager, request))


def _receive_weights(original: Callable[..., Any], updater: Any, dtypes: Any, **rest: Any) -> Any:
    """Gloo knows no 8-bit floats, so there the sender broadcasts their bytes."""
    group = compat.update_group(updater, rest["group_name"])
    if group is None or torch.distributed.get_backend(group) != "gloo":
        return original(updater, dtypes=dtypes, **rest)
    wanted = [getattr(torch, dtype) if isinstance(dtype, str) else dtype for dtype in dtypes]
    as_sent = [torch.uint8 if dtype.itemsize == 1 else dtype for dtype in wanted]
    received = original(updater, dtypes=as_sent, **rest)
    return [(name, t.view(dtype)) for (name, t), dtype in zip(received, wanted, strict=True)]


def _from_ipc(original: Handler, manager: Any, request: Any) -> Any:
    transaction = _begin(manager)
    transaction.streamed = True

    def handle() -> Any:
        with _pushed_halves_set_aside(transaction.target):
            reply = original(manager, request)
            if reply.success:
                transaction.target.mxfp8_config.stream.finish()
        return reply

    return _transact(manager, transaction, io_struct.UpdateWeightsFromIPCReqOutput, handle)


def _begin_update(original: Handler, manager: Any, request: Any) -> Any:
    reply = original(manager, request)
    if reply.success:
        ledger = _model(manager).mxfp8_config.ledger
        ledger.begin()
        ledger.in_session = True
    return reply


def _end_update(original: Handler, manager: Any, request: Any) -> Any:
    """The session ends even if it fails. SGLang would let an error stop the server."""
    if not _model(manager).mxfp8_config.ledger.in_session:
        return original(manager, request)
    try:
        _check_resident(manager)
    except ValueError as error:
        return io_struct.EndWeightUpdateReqOutput(success=False, message=str(error))
    unfinished: dict[str, str] = {}
    for _, runner in compat.get("updated_runners")(manager):
        if hasattr(runner.model, "mxfp8_config"):
            unfinished |= runner.model.mxfp8_config.stream.unfinished()
            runner.model.mxfp8_config.stream.discard_waiting()
    reply, transaction = original(manager, request), _begin(manager)
    if failure := sessions.end(transaction, unfinished):
        logger.error("Update session failed: %s", failure)
        return io_struct.EndWeightUpdateReqOutput(success=False, message=failure)
    reply.message = f"{reply.message}.{sessions.what_was_kept(transaction)}"
    return reply


def _resume_memory(original: Handler, manager: Any, request: Any) -> Any:
    reply = original(manager, request)
    if "weights" not in manager.offload_tags:
        kv_scales.restore(_model(manager))
    return reply


def _differences(manager: Any, path: str) -> str | None:
    """How the live weights differ from a checkpoint's, on any rank."""
    transaction = _begin(manager)
    try:
        _check_resident(manager)
        with closing(MappedCheckpoint(files.locate(path))) as checkpoint:
            compare(transaction, checkpoint)
        failure = None
    except Exception as error:
        failure = describe(error)
    return transaction.close(failure)


def _check_weights(original: Handler, manager: Any, request: Any) -> Any:
    if not request.action.startswith(_COMPARE):
        return original(manager, request)
    path = request.action.removeprefix(_COMPARE)
    failure = _differences(manager, path)
    message = failure or f"The live weights are those of {path}."
    return io_struct.CheckWeightsReqOutput(success=failure is None, message=message)
