"""Starts SGLang servers that listen on loopback only."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import cycle, filterfalse, islice
from pathlib import Path
from typing import Any

_START_SECONDS = 1800
# Low, because SGLang derives other ports by adding to one. Launches take them in turn, because a
# server that is still starting has not bound its port yet.
_PORTS = cycle(range(10000 + os.getpid() % 900 * 10, 20000))

opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def command(model: Path, port: int) -> list[str]:
    place = ["--model-path", str(model), "--host", "127.0.0.1", "--port", str(port)]
    return [sys.executable, "-m", "sglang.launch_server", *place]


def environment(scratch: str) -> dict[str, str]:
    return {
        **os.environ,
        # Without these, torch's own ports listen on every interface.
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{scratch}/rendezvous",
        # SGLang's kernel builds look for ninja on the path.
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }


def is_in_use(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@dataclass
class Server:
    url: str
    key: str
    log: Path
    start_seconds: float = 0.0
    timeout: float | None = 1800

    def post(self, route: str, **body: Any) -> tuple[bytes, float]:
        """Returns the reply and the seconds that it took. Raises ValueError for an HTTP error."""
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self.key}"}
        request = urllib.request.Request(self.url + route, json.dumps(body).encode(), headers)
        began = time.perf_counter()
        try:
            with opener.open(request, timeout=self.timeout) as reply:
                return reply.read(), time.perf_counter() - began
        except urllib.error.HTTPError as error:
            raise ValueError(f"{route}: {error.read().decode(errors='replace')}") from None


@contextmanager
def running(model: Path, flags: Sequence[str]) -> Iterator[Server]:
    """Starts a server and kills it on exit. Raises ValueError with its log if it does not start."""
    port = next(filterfalse(is_in_use, islice(_PORTS, 100)))
    with tempfile.TemporaryDirectory() as scratch:
        server = Server(f"http://127.0.0.1:{port}", secrets.token_hex(), Path(scratch, "log"))
        began = time.monotonic()
        with server.log.open("w") as log:
            process = subprocess.Popen(
                [*command(model, port), "--admin-api-key", server.key, *flags],
                env=environment(scratch),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            while "ready to roll" not in (text := server.log.read_text(errors="replace")):
                if process.poll() is not None or time.monotonic() - began > _START_SECONDS:
                    raise ValueError(f"the server did not start. Its log ends:\n{text[-3000:]}")
                time.sleep(0.2)
            server.start_seconds = time.monotonic() - began
            yield server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
