"""The `mxfp8` command. It sits in the top package, which may import every subcommand."""

import argparse
import json
import os
import sys
from contextlib import suppress

import torch

from mxfp8_evals import accuracy, bench, build, doctor, tune
from mxfp8_plugin.commands import console, inspect, quantize
from mxfp8_plugin.commands.interruption import interruptible

_COMMANDS = {
    "quantize": quantize,
    "inspect": inspect,
    "doctor": doctor,
    "eval": accuracy,
    "bench": bench,
    "tune": tune,
    "build": build,
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="mxfp8", description="Tools for serving MXFP8.")
    parser.set_defaults(json=False)
    console.add_subcommands(parser, "command", _COMMANDS)
    return parser


def main(argv: list[str] | None = None) -> int:
    """Exits with 1 for bad input or a fault found, 2 for bad usage, and 130 if interrupted."""
    args = _parser().parse_args(argv)
    command = _COMMANDS[args.command]
    try:
        with interruptible():
            result = command.run(args)
        print(json.dumps(result, indent=2) if args.json else command.render(result), flush=True)
    except KeyboardInterrupt:
        with suppress(OSError):  # after a hang-up there is no terminal
            print(f"mxfp8 {args.command}: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ValueError, OSError, torch.OutOfMemoryError) as error:
        print(f"mxfp8 {args.command}: {console.printable(str(error))}", file=sys.stderr)
        if args.json:
            print(json.dumps({"error": str(error)}))
        return 1
    return 1 if result.get("faults") else 0


if __name__ == "__main__":
    sys.exit(main())
