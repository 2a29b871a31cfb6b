"""Asks an OpenAI-compatible server for greedy answers."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import httpx

from mxfp8_evals.accuracy import prompts
from mxfp8_evals.accuracy.problems import Problem

_PAUSES = (1.0, 4.0, 15.0)  # before each retry
_WORTH_RETRYING = (408, 409, 425, 429)  # and every 5xx


class RequestFailed(ValueError):
    pass


class Reply(NamedTuple):
    text: str
    tokens: int | None
    seconds: float
    cut_short: bool


class Client:
    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        base = (url if "://" in url else f"http://{url}").rstrip("/")
        base = base.removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise ValueError("the API key holds characters that no HTTP header can")
        try:
            self._http = httpx.Client(
                base_url=f"{base}/v1",
                headers={"Authorization": f"Bearer {api_key.strip()}"} if api_key else {},
                timeout=httpx.Timeout(timeout, connect=10),
                limits=httpx.Limits(max_connections=None),
            )
        except httpx.InvalidURL as error:
            raise ValueError(f"--url is no URL: {error}") from None

    def close(self) -> None:
        self._http.close()

    def _request(self, route: str, body: Any, pauses: Sequence[float]) -> tuple[Any, float]:
        """The reply, and the seconds that the last attempt took."""
        for pause in (0, *pauses):
            time.sleep(pause)
            began = time.perf_counter()
            try:
                reply = self._http.request("GET" if body is None else "POST", route, json=body)
                if reply.is_success:
                    return reply.json(), time.perf_counter() - began
            except (httpx.HTTPError, ValueError) as error:
                fault = f"{type(error).__name__}: {error}"
                continue
            fault = f"HTTP {reply.status_code}: {reply.text[:300]}"
            if reply.status_code < 500 and reply.status_code not in _WORTH_RETRYING:
                break
        raise RequestFailed(f"/v1{route} gave {fault}")

    def first_model(self) -> str:
        try:
            return str(self._request("/models", None, ())[0]["data"][0]["id"])
        except (LookupError, TypeError):
            raise ValueError("the server lists no model; name one with --model") from None

    def answer(
        self, model: str, shots: Sequence[Problem], question: str, chat: bool, max_tokens: int
    ) -> Reply:
        """Raises RequestFailed."""
        body: dict[str, Any] = {"model": model, "temperature": 0, "max_tokens": max_tokens}
        body["stop"] = prompts.STOP
        if chat:
            body["messages"] = prompts.chat(shots, question)
        else:
            body["prompt"] = prompts.completion(shots, question)
        reply, seconds = self._request(
            "/chat/completions" if chat else "/completions", body, _PAUSES
        )
        try:
            choice, tokens = (
                reply["choices"][0],
                (reply.get("usage") or {}).get("completion_tokens"),
            )
            text = (choice["message"]["content"] or "") if chat else choice["text"]
            ending = choice.get("finish_reason")
        except (AttributeError, LookupError, TypeError):
            text = ending = None
        if not isinstance(text, str) or ending in ("abort", "error"):
            raise RequestFailed(f"the reply holds no finished answer: {str(reply)[:300]}")
        return Reply(text, tokens if isinstance(tokens, int) else None, seconds, ending == "length")
