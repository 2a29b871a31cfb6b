"""Runs a function before SGLang first uses a launch's flags in this process.

Every process passes through `ServerArgs.resolve_once`: the launcher to resolve the flags, and a
worker as it adopts them. This module runs while SGLang is half imported, so it imports none of it.
"""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


def before_flags_resolve(action: Callable[[], None]) -> None:
    def wrap(module: Any) -> None:
        # If a name is gone, the contract says so. Raising here would break SGLang's import.
        original = getattr(getattr(module, "ServerArgs", None), "resolve_once", None)
        if original is None:
            return

        @functools.wraps(original)
        def resolve_once(*args: Any, **kwargs: Any) -> Any:
            action()
            return original(*args, **kwargs)

        module.ServerArgs.resolve_once = resolve_once

    after_import(sys.modules["sglang.srt"], "server_args", wrap)


def after_import(package: ModuleType, name: str, action: Callable[[ModuleType], None]) -> None:
    """Call `action` on the package's submodule once that is imported whole.

    An import hook would miss an import that has already begun. Python ends every import by setting
    the submodule as an attribute of its package, so this waits for that assignment.
    """
    if name in vars(package):
        action(vars(package)[name])
        return
    plain: Any = type(package)

    def set_attribute(self: ModuleType, key: str, value: Any) -> None:
        plain.__setattr__(self, key, value)
        if key == name:
            self.__class__ = plain
            action(value)

    package.__class__ = type(plain.__name__, (plain,), {"__setattr__": set_attribute})
