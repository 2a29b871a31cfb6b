"""Asks an OpenAI-compatible server for greedy answers."""

import asyncio
import base64
import json
import secrets
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import httpx

from mxfp8_evals.accuracy import prompts
from mxfp8_evals.accuracy.endpoint import Endpoint
from mxfp8_evals.accuracy.problems import Problem

_PAUSES = (1.0, 4.0, 15.0)  # before each retry
_WORTH_RETRYING = (408, 409, 425, 429)  # and every 5xx


class RequestFailed(ValueError):
    pass


class Asking(NamedTuple):
    """The settings that all requests of a run share."""

    model: str
    shots: Sequence[Problem]
    chat: bool
    max_tokens: int


class Reply(NamedTuple):
    text: str
    tokens: int | None
    seconds: float
    cut_short: bool


class Client:
    """An HTTP client. It is asynchronous so that a slowly arriving reply can be cancelled."""

    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        self.endpoint, self._timeout = endpoint, timeout
        limits = httpx.Limits(max_connections=None)
        self._http = httpx.AsyncClient(
            base_url=endpoint.url,
            headers={"Authorization": f"Bearer {endpoint.key}"} if endpoint.key else {},
            timeout=httpx.Timeout(None, connect=10),
            limits=limits,
            follow_redirects=False,  # a redirect could lead to another server
            # Given a transport, httpx ignores the environment's proxies.
            transport=None if endpoint.may_use_proxy else httpx.AsyncHTTPTransport(limits=limits),
        )

    async def aclose(self) -> None:
        await self._http.aclose()

    def _excerpt(self, text: str) -> str:
        """The start of a reply without credentials, since some servers echo a rejected key."""
        url = self.endpoint.url
        login = f"{url.username}:{url.password}" if url.userinfo else ""
        basic = base64.b64encode(login.encode()).decode()
        for secret in filter(None, (self.endpoint.key, basic, url.password)):
            for spelling in (secret, json.dumps(secret)[1:-1], secret.replace("/", r"\/")):
                text = text.replace(spelling, "[key]")
        return text[:300]

    def _refusal(self, reply: httpx.Response) -> str:
        failure = f"HTTP {reply.status_code}: {self._excerpt(reply.text)}"
        if reply.has_redirect_location:
            target = self._excerpt(reply.headers["Location"])
            return f"HTTP {reply.status_code}, a redirect to {target}; --url must name the server"
        if reply.status_code in (401, 403) and not self.endpoint.key:
            return f"{failure} (no key was sent; give one with --api-key)"
        return failure

    async def _request(self, route: str, body: Any, pauses: Sequence[float]) -> tuple[Any, float]:
        """The reply, and the seconds that the last attempt took. All attempts share the timeout."""
        method, failure = "GET" if body is None else "POST", ""
        try:
            async with asyncio.timeout(self._timeout):
                for pause in (0, *pauses):
                    await asyncio.sleep(pause)
                    began = time.perf_counter()
                    try:
                        reply = await self._http.request(method, route, json=body)
                        if reply.is_success:
                            return reply.json(), time.perf_counter() - began
                    except (httpx.HTTPError, ValueError, RecursionError) as error:
                        failure = f"{type(error).__name__}: {self._excerpt(str(error))}"
                        continue
                    failure = self._refusal(reply)
                    if reply.status_code < 500 and reply.status_code not in _WORTH_RETRYING:
                        break
        except TimeoutError:
            earlier = f", after {failure}" if failure else ""
            failure = f"no whole reply within the --timeout of {self._timeout} s{earlier}"
        raise RequestFailed(f"{self.endpoint.address}{route} gave {failure}")

    async def get(self, route: str) -> Any:
        """Raises RequestFailed."""
        return (await self._request(route, None, ()))[0]

    async def post(self, route: str, body: Any) -> Any:
        """Raises RequestFailed."""
        return (await self._request(route, body, ()))[0]

    async def first_model(self) -> str:
        try:
            return str((await self.get("/v1/models"))["data"][0]["id"])
        except (LookupError, TypeError):
            raise ValueError("the server lists no model; name one with --model") from None

    async def _complete(
        self, asking: Asking, question: str, pauses: Sequence[float], **options: Any
    ) -> tuple[Any, float]:
        body = {"model": asking.model, "temperature": 0, "stop": prompts.STOP, **options}
        if asking.chat:
            body["messages"] = prompts.chat(asking.shots, question)
        else:
            body["prompt"] = prompts.completion(asking.shots, question)
        route = "/v1/chat/completions" if asking.chat else "/v1/completions"
        return await self._request(route, body, pauses)

    async def answer(self, asking: Asking, question: str) -> Reply:
        """Raises RequestFailed."""
        reply, seconds = await self._complete(
            asking, question, _PAUSES, max_tokens=asking.max_tokens
        )
        try:
            choice, tokens = (
                reply["choices"][0],
                (reply.get("usage") or {}).get("completion_tokens"),
            )
            text = (choice["message"]["content"] or "") if asking.chat else choice["text"]
            ending = choice.get("finish_reason")
        except (AttributeError, LookupError, TypeError):
            text = ending = None
        if not isinstance(text, str) or ending in ("abort", "error"):
            excerpt = self._excerpt(json.dumps(reply))
            raise RequestFailed(f"the reply holds no finished answer: {excerpt}")
        return Reply(text, tokens if isinstance(tokens, int) else None, seconds, ending == "length")

    async def first_logprobs(self, asking: Asking, question: str) -> Any:
        """The logprobs of an SGLang server's likeliest first tokens, or None if it gives none."""
        options = {"logprobs": True, "top_logprobs": 5} if asking.chat else {"logprobs": 5}
        try:
            # The salt bypasses the prefix cache, whose content depends on earlier traffic.
            reply, _ = await self._complete(
                asking, question, (), max_tokens=1, cache_salt=secrets.token_hex(8), **options
            )
            return reply["choices"][0]["logprobs"]["content" if asking.chat else "top_logprobs"]
        except (RequestFailed, LookupError, TypeError):
            return None
