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

# Some chat templates tell the date, which would change the prompts overnight.
_TODAY = date(2025, 1, 1)

Batch = Sequence[list[int]]


def encode(
    folder: Path, shots: Sequence[Problem], asked: Sequence[Problem], chat: bool
) -> list[list[int]]:
    """SGLang schedules a list of token ids together, and a list of texts as each is ready."""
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
    """Keeps what a GPU compiles on first use out of the timings."""
    _generate(server, batch, 4)


def answer(server: Server, batch: Batch, max_tokens: int) -> list[Reply]:
    """Each reply has the seconds of the whole batch. Earlier batches leave no trace in it."""
    server.post("/flush_cache?timeout=60")
    if examples := os.path.commonprefix(batch):  # noqa: RUF071, these are no paths
        _generate(server, [list(examples)], 1)  # so that the batch finds them in the cache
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
