"""The serving suite: real servers with dummy weights, one after the other, under four loads."""

import json
import random
import statistics
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mxfp8_evals.bench.report import Case, Suite
from mxfp8_evals.common import servers
from mxfp8_plugin.cli import console

# Every server captures CUDA graphs for large batches, which would otherwise be bound by Python.
_GRAPHS = "--cuda-graph-max-bs-decode 1280"
SERVERS = {
    "bf16": _GRAPHS,
    "fp8": f"--quantization fp8 {_GRAPHS}",
    "mxfp8": f"--quantization mxfp8 {_GRAPHS}",
    "block-fp8": _GRAPHS,
}
DEFAULT_SERVERS = ("bf16", "fp8", "mxfp8")  # block FP8 can take minutes to start
# SGLang serves block FP8 only from a checkpoint whose config declares it.
_BLOCK_FP8 = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
_DUMMY = ["--load-format", "dummy", "--skip-tokenizer-init", "--random-seed", "0"]


class Client:
    def __init__(self, server: servers.Server, vocabulary: int) -> None:
        self._server, self._vocabulary, self._random = server, vocabulary, random.Random(0)

    def tokens(self, count: int) -> list[int]:
        return self._random.choices(range(self._vocabulary), k=count)

    def check(self) -> None:
        """Checks that logprobs are finite. Dummy weights have no right answer to compare with."""
        sampling = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}
        text, _ = self._server.post(
            "/generate", input_ids=self.tokens(64), sampling_params=sampling, return_logprob=True
        )
        logprobs = [entry[0] for entry in json.loads(text)["meta_info"]["output_token_logprobs"]]
        if not all(value is not None and -1e4 < value <= 0 for value in logprobs):
            raise ValueError(f"the server's logprobs are {logprobs}")

    def seconds(self, prompts: list[list[int]], new_tokens: int) -> float:
        sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        text, seconds = self._server.post("/generate", input_ids=prompts, sampling_params=sampling)
        if {reply["meta_info"]["completion_tokens"] for reply in json.loads(text)} != {new_tokens}:
            raise ValueError("the server did not generate every token")
        return seconds


def _decode(batch: int) -> Callable[[Client, int], float]:
    def rate(client: Client, steps: int) -> float:
        prefill, whole = (
            client.seconds([client.tokens(128) for _ in range(batch)], new)
            for new in (1, steps + 1)
        )
        return batch * steps / (whole - prefill)

    return rate


def _gsm8k(client: Client, steps: int) -> float:
    shots = client.tokens(800)
    return 1200 * steps / client.seconds([shots + client.tokens(70) for _ in range(1200)], steps)


def _prefill(client: Client, _: int) -> float:
    return 8 * 2048 / client.seconds([client.tokens(2048) for _ in range(8)], 1)


class Load(NamedTuple):
    rate: Callable[[Client, int], float]  # tokens per second, given the number of decode steps
    steps: int
    repeats: int


LOADS = {
    "batch-1": Load(_decode(1), 256, 3),
    "batch-32": Load(_decode(32), 256, 3),
    "prefill": Load(_prefill, 1, 5),
    "gsm8k-like": Load(_gsm8k, 140, 3),
}


def measure(server: servers.Server, client: Client, load: Load) -> float:
    load.rate(client, 4)  # a warm-up, for kernels that compile on first use
    rates = []
    for _ in range(load.repeats):
        server.post("/flush_cache?timeout=60")
        rates.append(load.rate(client, load.steps))
    return round(statistics.median(rates), 1)


def run(
    config: Mapping[str, Any], launches: Mapping[str, list[str]], loads: Sequence[str]
) -> Suite:
    suite = Suite("tokens/s", True, list(launches))
    suite.cases = [Case("dummy weights", load) for load in loads]
    vocabulary = config.get("vocab_size") or config.get("text_config", {}).get("vocab_size", 1000)
    with tempfile.TemporaryDirectory() as folder:
        for name in console.steps("serving", list(launches)):
            declared = {"quantization_config": _BLOCK_FP8} if name == "block-fp8" else {}
            Path(folder, "config.json").write_text(json.dumps({**config, **declared}))
            try:
                with servers.running(Path(folder), [*_DUMMY, *launches[name]]) as server:
                    started = f"started in {server.start_seconds:.1f} s"
                    suite.notes.append(
                        f"{name} {started}, with {' '.join(launches[name]) or 'no flags'}"
                    )
                    client = Client(server, vocabulary)
                    client.check()
                    for case in suite.cases:
                        case.figures[name] = measure(server, client, LOADS[case.size])
            except (ValueError, OSError) as error:
                suite.errors.append(f"{name}: {error}")
    return suite
