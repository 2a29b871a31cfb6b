"""Checks the contract's rows against the SGLang that is installed."""

import inspect
import pkgutil
from collections.abc import Iterator
from functools import cache
from types import CodeType
from typing import Any

import sglang

from mxfp8_plugin.integration.contract.table import TABLE, Feature, Row

_STARS: dict[object, str] = {
    inspect.Parameter.VAR_POSITIONAL: "*",
    inspect.Parameter.VAR_KEYWORD: "**",
}


@cache
def locate(row: Row) -> tuple[Any, str]:
    """The module or class that holds the target, and the target's name in it."""
    module, _, path = row.name.partition(":")
    owners, _, name = path.rpartition(".")
    return pkgutil.resolve_name(f"{module}:{owners}"), name


def find(row: Row) -> Any:
    owner, name = locate(row)
    return getattr(owner, name) if name else owner


@cache
def problem(row: Row) -> str | None:
    """How the installed SGLang departs from the row, or None if it passes."""
    name = row.name.removesuffix(":")
    try:
        target = find(row)
    except Exception as error:  # importing a module may fail in any way
        return f"{name} is missing ({type(error).__name__}: {error})"
    if row.signature is not None and (found := _other_signature(row, target)) is not None:
        return f"{name} takes ({found}), but the plugin expects ({row.signature})"
    members = set(_members(target)) if row.members else set()
    lacking = [either for either in row.members.split() if members.isdisjoint(either.split("|"))]
    return f"{name} has no {', '.join(lacking)}" if lacking else None


@cache
def why_off(feature: Feature) -> str | None:
    problems = [problem(row) for row in TABLE.values() if row.feature is feature]
    if not any(problems):
        return None
    what = "cannot serve" if feature is Feature.CORE else f"has no support for {feature}"
    return f"mxfp8 {what} on SGLang {sglang.__version__}: {'; '.join(filter(None, problems))}"


def require(feature: Feature) -> None:
    if reason := why_off(feature):
        raise ValueError(reason)


def features_off() -> list[str]:
    """The reason for each feature that this SGLang does without."""
    reasons = (why_off(feature) for feature in Feature if feature is not Feature.IF_PRESENT)
    return list(filter(None, reasons))


def _other_signature(row: Row, function: Any) -> str | None:
    """The function's signature in the table's notation, if it does not match the row."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return "no arguments, being no function"
    names = [_STARS.get(parameter.kind, "") + parameter.name for parameter in parameters]
    prefix = "async " if inspect.iscoroutinefunction(inspect.unwrap(function)) else ""
    # Another plugin's wrapper that passes everything on hides the signature, but keeps it.
    if [parameter.kind for parameter in parameters[-2:]] == list(_STARS) and len(parameters) <= 3:
        return None
    accepted = [len(names)]
    if row.patch is None:
        required = [i + 1 for i, p in enumerate(parameters) if _is_required(p)]
        accepted = list(range(max(required, default=0), len(names) + 1))
    if any(prefix + ", ".join(names[:count]) == row.signature for count in accepted):
        return None
    return prefix + ", ".join(names)


def _is_required(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty and parameter.kind not in _STARS


def _members(target: Any) -> Iterator[str]:
    """No instance exists yet, so an attribute that a class's methods use counts as a member."""
    yield from dir(target)
    for cls in inspect.getmro(target) if inspect.isclass(target) else ():
        yield from inspect.get_annotations(cls)
        for function in filter(inspect.isfunction, vars(cls).values()):
            yield from _names_in(function.__code__)
            yield from _names_in(getattr(inspect.unwrap(function), "__code__", function.__code__))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
