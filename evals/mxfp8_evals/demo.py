"""`make serve`: serve a model in MXFP8 on loopback, on the GPU if there is one."""

import argparse
import json
import signal
import subprocess
import sys
import tempfile
import time

import torch

from mxfp8_evals.common import servers
from mxfp8_plugin.checkpoint.files import CheckpointError, locate

_QUESTION = {
    "model": "default",
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    "max_tokens": 32,
    "temperature": 0,
}


def _is_ready(url: str) -> bool:
    try:
        with servers.opener.open(f"{url}/health", timeout=30):
            return True
    except OSError:
        return False


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--port", type=int, default=30000)
    parser.add_argument("model", help="a folder or a hub id; other flags go to SGLang")
    args, flags = parser.parse_known_args()
    if servers.is_in_use(args.port):
        parser.error(f"port {args.port} is in use; try make serve PORT={args.port + 1}")
    try:
        folder = locate(args.model)  # with a hub id, every SGLang process would query the hub
    except CheckpointError as error:
        parser.error(str(error))
    url = f"http://127.0.0.1:{args.port}"
    command = servers.command(folder, args.port)
    command += ["--quantization", "mxfp8", "--served-model-name", args.model]
    command += (
        flags if torch.cuda.is_available() else ["--device", "cpu", "--sleep-on-idle", *flags]
    )
    with tempfile.TemporaryDirectory() as scratch:
        server = subprocess.Popen(command, env=servers.environment(scratch))
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, lambda *_: server.terminate())
        while server.poll() is None and not _is_ready(url):
            time.sleep(1)
        if server.poll() is None:
            print(
                f"\nServing {args.model} in MXFP8. Try this, and stop with Ctrl-C:\n\n"
                f"  curl {url}/v1/chat/completions -H 'Content-Type: application/json' "
                f"-d '{json.dumps(_QUESTION)}'\n",
                flush=True,
            )
        return server.wait()


if __name__ == "__main__":
    sys.exit(main())
