"""Samples from an SGLang server as an RL trainer does, and reads how that server is set up."""

import asyncio
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from mxfp8_evals.accuracy.client import Client
from mxfp8_plugin.cli import console

_AT_ONCE = 32
# These override the model's generation_config.json, so that tokens follow the whole softmax.
UNFILTERED = {"temperature": 1.0, "top_p": 1.0, "top_k": -1, "min_p": 0.0}
UNFILTERED |= {"repetition_penalty": 1.0}


class Setup(NamedTuple):
    """What `fake_quantize` needs to know of a server."""

    compute: str
    ignore: list[str]
    tp_size: int
    ep_size: int
    layers: list[str]  # those that are quantized


class Rollout(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    decoded: list[float]  # the tokens' logprobs as they were sampled
    prefilled: list[float]  # and as the server scores the finished sequence


async def read_setup(client: Client) -> Setup | None:
    """None for a server that quantizes nothing, which is the baseline to compare with."""
    info = await client.get("/server_info")
    try:
        if "mxfp8" in info:
            section = info["mxfp8"]
            layers = [name for name, layer in section["layers"].items() if "compute" in layer]
            sizes = info["tp_size"], info["ep_size"]
            return Setup(section["compute"], list(section["ignore"]), *sizes, layers)
        quantization = info["quantization"]
    except (LookupError, TypeError, AttributeError):
        raise ValueError(f"{client.endpoint.address}/server_info is not SGLang's") from None
    if quantization is not None:
        raise ValueError(
            f"{client.endpoint.address} quantizes to {quantization}, but its /server_info has no "
            "mxfp8 section, so this plugin does not serve it or cannot say how"
        )
    return None


def _logprobs(entries: Any) -> list[float]:
    values = [float(entry[0]) for entry in entries]
    if not values or not all(map(math.isfinite, values)):
        raise ValueError
    return values


async def _roll_out(client: Client, prompt: list[int], most: int) -> tuple[Rollout, set[str]]:
    """One sample, and the versions of the weights that produced and scored it."""

    async def ask(ids: list[int], new_tokens: int, start: int) -> Any:
        body = {"input_ids": ids, "return_logprob": True, "logprob_start_len": start}
        body["sampling_params"] = {**UNFILTERED, "max_new_tokens": new_tokens}
        return await client.post("/generate", body)

    sampled = await ask(prompt, most, -1)
    try:
        first = sampled["meta_info"]
        tokens = [int(entry[1]) for entry in first["output_token_logprobs"]]
    except (LookupError, TypeError, ValueError):
        raise ValueError(f"{client.endpoint.address}/generate gave no logprobs") from None
    scored = await ask(prompt + tokens, 1, len(prompt) - 1)
    try:
        second = scored["meta_info"]
        decoded = _logprobs(first["output_token_logprobs"])
        prefilled = _logprobs(second["input_token_logprobs"][1:])
        if len(prefilled) != len(decoded):
            raise ValueError
    except (LookupError, TypeError, ValueError):
        raise ValueError(
            f"{client.endpoint.address}/generate gave no finite logprob for some token"
        ) from None
    versions = {str(info.get("weight_version")) for info in (first, second)}
    return Rollout(prompt, tokens, decoded, prefilled), versions


async def sample(client: Client, prompts: Sequence[list[int]], most: int) -> list[Rollout]:
    """One rollout of at most `most` tokens for each prompt."""
    slots = asyncio.Semaphore(_AT_ONCE)

    async def in_turn(prompt: list[int]) -> tuple[Rollout, set[str]]:
        async with slots:
            return await _roll_out(client, prompt, most)

    tasks = [asyncio.create_task(in_turn(prompt)) for prompt in prompts]
    try:
        results = [await task for task in console.steps("sampling", tasks)]
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    if len({version for _, versions in results for version in versions}) > 1:
        raise ValueError("the server's weights were updated while it was sampled")
    return [rollout for rollout, _ in results]
