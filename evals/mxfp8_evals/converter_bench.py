"""Time the converter against `cp -r` on random checkpoints, and measure its peak memory.

python -m mxfp8_evals.converter_bench SCRATCH_DIR --layers 8 80
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

from mxfp8_evals.common.models import write_model

# A forked child inherits its parent's peak memory, so a small process starts the command.
_REPORT_PEAK = (
    "import resource, subprocess, sys;"
    "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)
_FP8_BLOCKS = {"block-fp8": (128, 128), "channel-fp8": (1, 0), "tensor-fp8": (0, 0)}
_MXFP8 = [sys.executable, "-m", "mxfp8_plugin.cli.main"]


def _write(folder: Path, layers: int, source_format: str) -> None:
    if source_format != "mxfp8":
        write_model(folder, layers, _FP8_BLOCKS.get(source_format))
        return
    write_model(floats := folder.with_name("floats"), layers)
    subprocess.run([*_MXFP8, "quantize", floats, folder], check=True, capture_output=True)
    shutil.rmtree(floats)


def _measure(command: list[str], output: Path) -> tuple[float, int]:
    """Seconds and peak resident MiB of a command that creates `output`. The source is cached."""
    os.sync()
    began = time.monotonic()
    peak = subprocess.check_output([sys.executable, "-c", _REPORT_PEAK, *command, str(output)])
    seconds = time.monotonic() - began
    shutil.rmtree(output)
    return round(seconds, 1), int(peak) // 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path, help="a folder with room for two checkpoints")
    parser.add_argument("--layers", type=int, nargs="+", default=[8, 80])
    parser.add_argument("--devices", nargs="+", default=["auto"])
    parser.add_argument(
        "--sources", nargs="+", choices=["bf16", *_FP8_BLOCKS, "mxfp8"], default=["bf16"]
    )
    args = parser.parse_args()
    for layers, source_format in product(args.layers, args.sources):
        with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
            source, output = Path(scratch, "source"), Path(scratch, "output")
            _write(source, layers, source_format)
            gigabytes = sum(file.stat().st_size for file in source.iterdir()) / 1e9
            verbs = ["quantize"] if source_format == "bf16" else ["quantize", "dequantize"]
            commands = {"cp": ["cp", "-r", "--reflink=never", str(source)]}
            for verb, device in product(verbs, args.devices):
                commands[f"{verb} on {device}"] = [*_MXFP8, verb, str(source), "--device", device]
            for name, command in commands.items():
                seconds, peak = _measure(command, output)
                size = f"{gigabytes:.1f} GB of {source_format}"
                print(f"{size}, {name}: {seconds} s, {peak} MiB", flush=True)


if __name__ == "__main__":
    main()
