"""The real SGLang server in a process group of its own, on loopback."""

import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import requests

from mxfp8_evals.common import servers
from support.targets import ON_GPU

_CPU_FLAGS = ["--device", "cpu"]
_GPU_FLAGS = ["--mem-fraction-static", "0.95", "--max-total-tokens", "16384"]
_GPU_FLAGS += ["--cuda-graph-max-bs-decode", "16", "--chunked-prefill-size", "1024"]

_LAUNCHERS = [sys.executable, "-P", str(Path(__file__).with_name("launchers.py"))]
WAYS = {
    "launch_server": [sys.executable, "-m", "sglang.launch_server"],
    "serve": [str(Path(sys.executable).with_name("sglang")), "serve"],
    "one_batch": [sys.executable, "-m", "sglang.benchmark.one_batch"],
    "small_host": [sys.executable, "-P", str(Path(__file__).with_name("small_host.py"))],
    **{way: [*_LAUNCHERS, way] for way in ("python", "engine", "ray")},
}


class Server:
    def __init__(self, port, log_path):
        self.url, self._log_path = f"http://127.0.0.1:{port}", log_path

    @property
    def log(self):
        return self._log_path.read_text(errors="replace")

    @property
    def summary(self):
        (line,) = [line for line in self.log.splitlines() if "] mxfp8:" in line]
        return line

    def get(self, route):
        return requests.get(self.url + route, timeout=60)

    def post(self, route, **body):
        headers = {"Authorization": "Bearer admin"}
        return requests.post(self.url + route, json=body, headers=headers, timeout=600)

    def ask_text(self, route, **body):
        reply = self.post(route, **body)
        assert reply.ok, reply.text + self.log[-3000:]
        return reply.text

    def ask(self, route, **body):
        return json.loads(self.ask_text(route, **body))

    def chat(self, question, tokens=16):
        messages = [{"role": "user", "content": question}]
        reply = self.ask(
            "/v1/chat/completions", model="x", messages=messages, temperature=0, max_tokens=tokens
        )
        return reply["choices"][0]["message"]["content"]

    def generate(self, prompts, new_tokens=1, top=0, adapter=None, **sampling):
        """Greedy continuations, with logprobs for every position but the first."""
        replies = self.ask(
            "/generate",
            input_ids=prompts,
            sampling_params={
                "temperature": 0,
                "max_new_tokens": new_tokens,
                "ignore_eos": True,
                **sampling,
            },
            return_logprob=True,
            logprob_start_len=0,
            top_logprobs_num=top,
            lora_path=adapter,
        )
        # SGLang reports a prompt's highest token id as 0, so the prompts are passed on as sent.
        return [{**r["meta_info"], "prompt": p} for r, p in zip(replies, prompts, strict=True)]

    def logprobs(self, prompt, new_tokens=4):
        (info,) = self.generate([prompt], new_tokens)
        return [e[0] for e in info["input_token_logprobs"][1:] + info["output_token_logprobs"]]


# Below the ephemeral range, and low enough for SGLang to derive its other ports from. Launches take
# them in turn, because a server that is still starting has not bound its port yet.
_PORTS = itertools.cycle(range(20000 + os.getpid() % 1000 * 10, 32000))


def _free_port():
    for port in itertools.islice(_PORTS, 100):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise RuntimeError("no free port")


def environment(folder):
    """Keeps every port on loopback."""
    variables = {**servers.environment(str(folder)), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    variables["SGLANG_CUDA_COREDUMP_BEFORE_CRASH"] = "0"  # else a failed server lingers a minute
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    return variables


@contextmanager
def launch(folder, model, *flags, env=None, way="launch_server"):
    """Start a server with `folder` as its working directory. Yields (process, Server) at once."""
    folder.mkdir(exist_ok=True)
    port, log_path = _free_port(), folder / "server.log"
    command = [*WAYS[way], "--model-path", str(model), "--host", "127.0.0.1", "--port", str(port)]
    command += ["--admin-api-key", "admin"] * ("--tokenizer-worker-num" not in flags)
    command += ["--sleep-on-idle"]  # else an idle server spins on a core that the test needs
    command += [*(_GPU_FLAGS if ON_GPU else _CPU_FLAGS), *flags]
    variables = {**environment(folder), **(env or {})}
    with log_path.open("w") as log:
        process = subprocess.Popen(
            command, cwd=folder, env=variables, stdout=log, stderr=log, start_new_session=True
        )
    try:
        yield process, Server(port, log_path)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def serve(folder, model, *flags, **options):
    with launch(folder, model, *flags, **options) as (process, server):
        deadline = time.monotonic() + 900
        while "ready to roll" not in server.log:
            assert process.poll() is None and time.monotonic() < deadline, server.log[-6000:]
            time.sleep(0.3)
        yield server


def refusal(folder, model, *flags, **options):
    """The log of a launch that must fail."""
    with launch(folder, model, *flags, **options) as (process, server):
        deadline = time.monotonic() + 600
        while process.poll() is None:
            assert "ready to roll" not in server.log and time.monotonic() < deadline
            time.sleep(0.3)
        assert process.returncode != 0
        return server.log
