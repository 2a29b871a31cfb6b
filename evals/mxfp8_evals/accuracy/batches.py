"""Asks an SGLang server in fixed batches, so that equal weights give equal answers."""

import json
import os
from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import Any

from mxfp8_evals.accuracy import pretrained, prompts
from mxfp8_evals.accuracy.client import Reply
from mxfp8_evals.accuracy.problems import Problem
from mxfp8_evals.common.servers import Server

# Some chat templates include the date, which would change the prompts from day to day.
_TODAY = date(2025, 1, 1)

Batch = Sequence[list[int]]


def encode(
    folder: Path, shots: Sequence[Problem], asked: Sequence[Problem], chat: bool
) -> list[list[int]]:
    """Tokenizes the prompts, so that SGLang schedules them as one batch.

    SGLang would schedule a list of texts one by one, as each is tokenized.
    """
    tokenizer = pretrained.tokenizer(folder)
    if not chat:
        return list(tokenizer([prompts.completion(shots, p.question) for p in asked]).input_ids)
    if not tokenizer.chat_template:
        raise ValueError(f"{folder} has no chat template; use --prompt completion")
    chats = [prompts.chat(shots, problem.question) for problem in asked]
    encoded = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, return_dict=True, strftime_now=_TODAY.strftime
    )
    return list(encoded["input_ids"])


def _generate(server: Server, batch: Batch, max_tokens: int) -> tuple[Any, float]:
    sampling = {"temperature": 0, "max_new_tokens": max_tokens, "stop": prompts.STOP}
    text, seconds = server.post("/generate", input_ids=batch, sampling_params=sampling)
    return json.loads(text), seconds


def warm_up(server: Server, batch: Batch) -> None:
    """Runs a batch once, so that kernels that compile on first use stay out of the timings."""
    _generate(server, batch, 4)


def answer(server: Server, batch: Batch, max_tokens: int) -> list[Reply]:
    """Answers a batch after flushing the prefix cache, so that earlier batches cannot affect it.

    Each reply holds the seconds of the whole batch.
    """
    server.post("/flush_cache?timeout=60")
    if examples := os.path.commonprefix(batch):  # noqa: RUF071, these are no paths
        _generate(server, [list(examples)], 1)  # puts the shared examples in the prefix cache
    outputs, seconds = _generate(server, batch, max_tokens)
    replies = []
    for output in outputs:
        info = output["meta_info"]
        if (ending := info["finish_reason"]["type"]) not in ("stop", "length"):
            raise ValueError(f"the server gave up on a question: {info['finish_reason']}")
        replies.append(
            Reply(output["text"], info["completion_tokens"], seconds, ending == "length")
        )
    return replies
