"""A recipe: a TOML file whose keys are a command's flags."""

import argparse
import tomllib
from pathlib import Path

import mxfp8_configs

_SHIPPED = Path(mxfp8_configs.__file__).with_name("recipes")


def names() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.toml"))


def read(recipe: str, parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Parses a recipe, given as a shipped name or a path. `parser` needs `exit_on_error=False`."""
    path = _SHIPPED / f"{recipe}.toml" if recipe in names() else Path(recipe).expanduser()
    if not path.is_file():
        raise ValueError(f"--recipe {recipe} is no file, nor one of {', '.join(names())}")
    try:
        fields = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        flags, defaults = [], vars(parser.parse_args([]))
        for key, value in fields.items():
            if "_" in key or (name := key.replace("-", "_")) not in defaults:
                keys = ", ".join(defaults).replace("_", "-")
                raise ValueError(f"{key} is no key of a recipe; the keys are {keys}")
            if not isinstance(value, str | int):
                raise ValueError(f"{key} must be a string, a whole number, true or false")
            if defaults[name] is not False or not isinstance(value, bool):
                flags.append(f"--{key}={value}")
            elif value:
                flags.append(f"--{key}")
        return parser.parse_args(flags)
    except (ValueError, argparse.ArgumentError) as error:
        raise ValueError(f"{path}: {error}") from None
