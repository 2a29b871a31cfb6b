"""Reports a session's weight version only once the session has ended well.

SGLang would report it with the first call that names it. These hooks run beside the tokenizer.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from sglang.srt.managers import io_struct

from mxfp8_plugin.integration import compat

Method = Callable[..., Awaitable[Any]]


@dataclass
class _Session:
    is_open: bool = True
    version: str | None = None


def install() -> None:
    compat.wrap("session_call", _session_call)
    compat.wrap("set_weight_version", _set_version)
    for route in ("send_disk_update", "send_tensors", "send_broadcast", "send_ipc_update"):
        compat.wrap(route, _send_update)


def _session(manager: Any) -> _Session | None:
    session: _Session | None = vars(manager).get("mxfp8_session")
    return session if session is not None and session.is_open else None


async def _session_call(original: Method, manager: Any, communicator: Method, request: Any) -> Any:
    # SGLang calls this while it holds requests back, so none is labelled with the old version.
    async def call(request: Any) -> Any:
        replies = await communicator(request)
        succeeded = all(reply.success for reply in replies)
        if isinstance(request, io_struct.BeginWeightUpdateReqInput) and succeeded:
            manager.mxfp8_session = _Session()
        elif isinstance(request, io_struct.EndWeightUpdateReqInput):
            # The version is kept, since an end that fails while memory is released can be repeated.
            ended = vars(manager).get("mxfp8_session", _Session())
            ended.is_open = False
            if succeeded and ended.version is not None:
                await manager.update_weight_version(
                    io_struct.UpdateWeightVersionReqInput(new_version=ended.version)
                )
        return replies

    is_ours = manager.model_config.quantization == "mxfp8"
    return await original(manager, call if is_ours else communicator, request)


async def _set_version(original: Method, manager: Any, request: Any) -> None:
    if (session := _session(manager)) is None:
        await original(manager, request)
    else:
        session.version = request.new_version


async def _send_update(original: Method, manager: Any, request: Any, *args: Any, **kw: Any) -> Any:
    session, version = _session(manager), request.weight_version
    if session is None or version is None:
        return await original(manager, request, *args, **kw)
    request.weight_version = None
    try:
        succeeded, message, *rest = await original(manager, request, *args, **kw)
    finally:
        request.weight_version = version
    if succeeded:
        session.version = version
        message += f" The weight version will be {version} once the session has ended."
    return succeeded, message, *rest
