"""Identifies a server. Its URL and model id are not enough: a restart or an update keeps both."""

import asyncio
from collections.abc import Iterable, Mapping
from typing import Any

from mxfp8_evals.accuracy import prompts
from mxfp8_evals.accuracy.client import Asking, Client, RequestFailed
from mxfp8_evals.accuracy.runs import Answer

# The fields that identify an SGLang server. They are listed by name because /server_info also holds
# its API keys.
_FIELDS = {
    "/model_info": ("model_path", "weight_version", "tokenizer_path", "reasoning_parser"),
    "/server_info": (
        "quantization",
        "dtype",
        "kv_cache_dtype",
        "revision",
        "attention_backend",
        "speculative_algorithm",
        "tp_size",
        "version",
    ),
}
# --same-server overrides a difference in these, because they can differ for the same weights.
_CIRCUMSTANTIAL = ("url", "logprobs")
_PROBE = "A box holds 12 pens. How many pens are in 7 boxes?"
_MAX_PROBES = 4
_REPLAYED = 16


async def _described(client: Client, route: str) -> dict[str, Any]:
    try:
        info = await client.get(route)
    except RequestFailed:  # other servers have no such route
        return {}
    return {key: info[key] for key in _FIELDS[route] if isinstance(info, dict) and key in info}


async def _fingerprint(client: Client, asking: Asking) -> dict[str, str]:
    """A digest of a fixed prompt's logprobs, or nothing if they never repeat.

    Logprobs change when the request is batched with another client's.
    """
    last = None
    for _ in range(_MAX_PROBES):
        if not (logprobs := await client.first_logprobs(asking, _PROBE)):
            break
        if logprobs == last:
            return {"logprobs": prompts.digest(logprobs)}
        last = logprobs
    return {}


async def identify(client: Client, asking: Asking) -> dict[str, Any]:
    model, server = await asyncio.gather(*(_described(client, route) for route in _FIELDS))
    fingerprint = await _fingerprint(client, asking) if model or server else {}
    return {**server, **model, "url": client.endpoint.address, **fingerprint}


def difference(then: Mapping[str, Any], now: Mapping[str, Any], vouched: bool) -> str | None:
    """A reason to believe that these are two different servers, or None."""
    for key in then:
        if key in now and then[key] != now[key] and not (vouched and key in _CIRCUMSTANTIAL):
            if key == "logprobs":
                return "the logprobs of a fixed prompt have changed"
            return f"the {key} was {then[key]!r} and is now {now[key]!r}"
    return None


def to_replay(
    then: Mapping[str, Any], now: Mapping[str, Any], answers: Iterable[Answer]
) -> list[Answer]:
    """The saved answers that a server must reproduce if logprobs cannot identify it."""
    if "logprobs" in then and "logprobs" in now:
        return []
    # One changed token changes all that follows, so other weights rarely repeat a long answer.
    return sorted(answers, key=lambda answer: len(answer.text), reverse=True)[:_REPLAYED]
