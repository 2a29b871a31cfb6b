"""Turns requests away while the weights are a mixture of two versions."""

from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from sglang.srt.managers import io_struct

from mxfp8_plugin.integration import compat
from mxfp8_plugin.runtime.state import is_mxfp8, state_of


def _refusal(scheduler: Any) -> str | None:
    model = scheduler.tp_worker.model_runner.model
    if not is_mxfp8(model) or (mixture := state_of(model).ledger.mixture) is None:
        return None
    return (
        "The weights are a mixture of two versions, so no request is served until an update makes "
        f"them whole. {mixture}"
    )


def queue_request(
    original: Callable[..., None], scheduler: Any, request: Any, *args: Any, **kwargs: Any
) -> None:
    # A request that is queued again has run before, and `continue_generation` ends those.
    is_retracted = kwargs.get("is_retracted") or any(args)
    if is_retracted or (message := _refusal(scheduler)) is None:
        original(scheduler, request, *args, **kwargs)
    else:
        compat.get("prepare_abort")(request, message, HTTPStatus.SERVICE_UNAVAILABLE)
        compat.retire_request(scheduler, request)


def continue_generation(original: Callable[..., Any], scheduler: Any, request: Any) -> Any:
    """Abort the requests that were paused for an update, if that update left a mixture."""
    if (message := _refusal(scheduler)) is not None:
        reason = {
            "type": "abort",
            "status_code": HTTPStatus.SERVICE_UNAVAILABLE,
            "message": message,
        }
        scheduler.abort_request(
            io_struct.AbortReq(abort_all=True, abort_message=message, finished_reason=reason)
        )
    return original(scheduler, request)
