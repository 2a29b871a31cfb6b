"""The version of the installed plugin."""

from importlib import metadata


def version() -> str:
    try:
        return metadata.version("sglang-mxfp8")
    except metadata.PackageNotFoundError:
        return "(not installed)"
