"""Time `mxfp8 quantize` against `cp -r` on random checkpoints, and measure its peak memory.

python -m mxfp8_evals.converter_bench SCRATCH_DIR --layers 8 80
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from mxfp8_evals.common.models import write_model

# A forked child inherits its parent's peak memory, so a small process starts the command.
_REPORT_PEAK = (
    "import resource, subprocess, sys;"
    "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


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
    args = parser.parse_args()
    for layers in args.layers:
        with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
            source, output = Path(scratch, "source"), Path(scratch, "output")
            write_model(source, layers)
            gigabytes = sum(file.stat().st_size for file in source.iterdir()) / 1e9
            convert = [sys.executable, "-m", "mxfp8_plugin.cli.main", "quantize", str(source)]
            commands = {"cp": ["cp", "-r", "--reflink=never", str(source)]}
            commands |= {device: [*convert, "--device", device] for device in args.devices}
            for name, command in commands.items():
                seconds, peak = _measure(command, output)
                print(f"{gigabytes:.1f} GB, {name}: {seconds} s, {peak} MiB", flush=True)


if __name__ == "__main__":
    main()
