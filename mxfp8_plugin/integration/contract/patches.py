"""Applies the contract's patches. SGLang's own hook registry is not used, since it hides errors."""

import functools
import inspect
import pkgutil
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from mxfp8_plugin.integration.contract.check import find, locate, why_off
from mxfp8_plugin.integration.contract.table import TABLE, Phase, Row


def resolve(patch: str) -> Any:
    return pkgutil.resolve_name(f"mxfp8_plugin.integration.{patch}")


@functools.cache
def apply(phase: Phase) -> None:
    """All patches are imported before any is applied, so that a failed import changes nothing."""
    rows = [row for row in TABLE.values() if row.phase is phase]
    names = {row: row.patch_if_off if why_off(row.feature) else row.patch for row in rows}
    patches = {row: resolve(name) for row, name in names.items() if name}
    for row, patch in patches.items():
        if why_off(row.feature):
            with suppress(ImportError, AttributeError):  # what is gone cannot run either
                wrap(row, patch)
        elif callable(patch):
            wrap(row, patch)
        else:
            setattr(*locate(row), patch)


def wrap(row: Row, patch: Callable[..., Any]) -> None:
    """Have `patch(original, *args, **kwargs)` called in place of the row's target."""
    original, (owner, name) = find(row), locate(row)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return patch(original, *args, **kwargs)

    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod | classmethod)
    setattr(owner, name, staticmethod(wrapped) if is_static else wrapped)
