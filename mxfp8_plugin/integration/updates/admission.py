"""Turns requests away while the weights are a mixture of two versions."""

from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from sglang.srt.managers.io_struct import AbortReq

from mxfp8_plugin.integration import compat


def install() -> None:
    compat.wrap("queue_request", _queue_request)
    compat.wrap("continue_generation", _continue_generation)


def _refusal(scheduler: Any) -> str | None:
    config = getattr(scheduler.tp_worker.model_runner.model, "mxfp8_config", None)
    if config is None or config.ledger.mixture is None:
        return None
    return (
        "The weights are a mixture of two versions, so no request is served until an update makes "
        f"them whole. {config.ledger.mixture}"
    )


def _queue_request(
    original: Callable[..., None], scheduler: Any, request: Any, *args: Any, **kwargs: Any
) -> None:
    # A request that is queued again has run before, and `_continue_generation` ends those.
    is_retracted = kwargs.get("is_retracted") or any(args)
    if is_retracted or (message := _refusal(scheduler)) is None:
        original(scheduler, request, *args, **kwargs)
    else:
        compat.get("prepare_abort")(request, message, HTTPStatus.SERVICE_UNAVAILABLE)
        compat.retire_request(scheduler, request)


def _continue_generation(original: Callable[..., Any], scheduler: Any, request: Any) -> Any:
    """Requests that were paused for the update must not go on with it."""
    if (message := _refusal(scheduler)) is not None:
        reason = {
            "type": "abort",
            "status_code": HTTPStatus.SERVICE_UNAVAILABLE,
            "message": message,
        }
        scheduler.abort_request(
            AbortReq(abort_all=True, abort_message=message, finished_reason=reason)
        )
    return original(scheduler, request)
