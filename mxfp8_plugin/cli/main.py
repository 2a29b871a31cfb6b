"""The `mxfp8` command: parses its arguments, runs a subcommand, and prints the result."""

import argparse
import importlib
import json
import os
import sys
from contextlib import suppress
from types import ModuleType

import torch

from mxfp8_plugin.cli import console
from mxfp8_plugin.cli.interruption import interruptible
from mxfp8_plugin.version import version

# Imported by name, so that the plugin's package does not depend on the evaluation tools.
_COMMANDS = {
    "quantize": "mxfp8_evals.quantize",  # which adds --budget to cli/quantize.py
    "dequantize": "mxfp8_plugin.cli.dequantize",
    "inspect": "mxfp8_plugin.cli.inspect",
    "doctor": "mxfp8_plugin.cli.doctor",
    "eval": "mxfp8_evals.accuracy",
    "bench": "mxfp8_evals.bench",
    "tune": "mxfp8_evals.tune",
    "build": "mxfp8_plugin.cli.build",
}


def _import_commands(argv: list[str]) -> dict[str, ModuleType]:
    """The subcommand that `argv` names, or all of them if the help has to list them."""
    if argv[:1] == ["--version"]:
        return {}
    names = [argv[0]] if argv and argv[0] in _COMMANDS else _COMMANDS
    return {name: importlib.import_module(_COMMANDS[name]) for name in names}


def main(argv: list[str] | None = None) -> int:
    """Return 1 for bad input or a failed check, and 130 if interrupted. Bad usage exits with 2."""
    commands = _import_commands(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="mxfp8", description="Tools for serving MXFP8.")
    parser.add_argument("--version", action="version", version=f"sglang-mxfp8 {version()}")
    parser.set_defaults(json=False)
    console.add_subcommands(parser, "command", commands)
    args = parser.parse_args(argv)
    command = commands[args.command]
    try:
        with interruptible():
            result = command.run(args)
        print(json.dumps(result, indent=2) if args.json else command.render(result), flush=True)
    except KeyboardInterrupt:
        with suppress(OSError):  # after a hang-up there is no terminal
            print(f"mxfp8 {args.command}: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has closed the pipe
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
