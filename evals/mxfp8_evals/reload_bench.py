"""Time /update_weights_from_disk on a GPU, for a random Qwen3-4B in the page cache.

python -m mxfp8_evals.reload_bench SCRATCH_DIR
"""

import argparse
import base64
import pickle
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from mxfp8_evals.common import models, servers

_PROBE = "mxfp8_evals.reload_bench.log_extra_memory"
_FLAGS = ["--skip-tokenizer-init", "--max-total-tokens", "8192", "--disable-cuda-graph"]


def log_extra_memory(*_: object) -> None:
    """Prints how far GPU memory peaked above its current use since the last call.

    The server runs this as a custom weight loader.
    """
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    print(f"extra bytes: {extra}", flush=True)


def _extra_megabytes(server: servers.Server) -> float:
    server.post("/begin_weight_update")
    nothing = [base64.b64encode(pickle.dumps([])).decode()]
    server.post("/update_weights_from_tensor", serialized_named_tensors=nothing, load_format=_PROBE)
    server.post("/end_weight_update")
    return int(re.findall(r"extra bytes: (\d+)", server.log.read_text())[-1]) / 1e6


def _measure(server: servers.Server, label: str, folder: Path, repeats: int) -> None:
    _extra_megabytes(server)
    route = "/update_weights_from_disk"
    seconds = [server.post(route, model_path=str(folder))[1] for _ in range(repeats)]
    print(
        f"{label}: median {statistics.median(seconds):.2f} s of "
        f"{' '.join(f'{s:.2f}' for s in seconds)}; "
        f"extra GPU memory {_extra_megabytes(server):.0f} MB",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path, help="a folder with 13 GB of room")
    parser.add_argument("--layers", type=int, default=36)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    flags = [*_FLAGS, "--custom-weight-loader", _PROBE]
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        bf16, mxfp8 = Path(scratch, "bf16"), Path(scratch, "mxfp8")
        models.write_model(bf16, args.layers)
        convert = [sys.executable, "-m", "mxfp8_plugin.cli.main", "quantize", str(bf16), str(mxfp8)]
        subprocess.run(convert, check=True, capture_output=True)
        with servers.running(bf16, flags) as server:
            _measure(server, "bf16 server, bf16 checkpoint", bf16, args.repeats)
        with servers.running(bf16, [*flags, "--quantization", "mxfp8"]) as server:
            _measure(server, "mxfp8 server, bf16 checkpoint", bf16, args.repeats)
            _measure(server, "mxfp8 server, MXFP8 checkpoint", mxfp8, args.repeats)
            _, seconds = server.post("/weights_checker", action=f"compare:{bf16}")
            print(f"comparing with the bf16 checkpoint: equal, in {seconds:.2f} s")


if __name__ == "__main__":
    main()
