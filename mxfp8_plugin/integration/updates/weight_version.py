"""Reports a session's weight version only once the session has ended well.

SGLang would report it after the first request that names it. These wrappers run in the tokenizer
manager's process.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from sglang.srt.managers import io_struct

Method = Callable[..., Awaitable[Any]]


@dataclass
class _Session:
    is_open: bool = True
    version: str | None = None


def _session(manager: Any) -> _Session | None:
    session: _Session | None = vars(manager).get("mxfp8_session")
    return session if session is not None and session.is_open else None


async def session_call(original: Method, manager: Any, communicator: Method, request: Any) -> Any:
    # SGLang holds new requests back while it awaits `call`, so none gets a stale version.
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


async def set_version(original: Method, manager: Any, request: Any) -> None:
    if (session := _session(manager)) is None:
        await original(manager, request)
    else:
        session.version = request.new_version


async def send_update(original: Method, manager: Any, request: Any, *args: Any, **kw: Any) -> Any:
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
