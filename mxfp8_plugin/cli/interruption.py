"""Turns each signal that would end a command into KeyboardInterrupt, so that it can clean up."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

# The catchable signals that end a process by default, except those that report a crash. Python
# already ignores SIGPIPE and SIGXFSZ.
_NAMES = "HUP INT QUIT TERM USR1 USR2 ALRM VTALRM PROF XCPU IO PWR STKFLT"
_SIGNALS = (
    *(getattr(signal, f"SIG{name}") for name in _NAMES.split()),
    *range(signal.SIGRTMIN, signal.SIGRTMAX + 1),
)


@dataclass
class _State:
    received: bool = False
    may_raise: bool = False


_state = _State()


def _on_signal(*_: object) -> None:
    _state.received = True
    _raise_once()


def _raise_once() -> None:
    """Raise KeyboardInterrupt at most once, since a second one would abort the cleanup."""
    if _state.received and _state.may_raise:
        _state.may_raise = False
        raise KeyboardInterrupt


@contextmanager
def interruptible() -> Iterator[None]:
    """Within this context, a terminating signal raises KeyboardInterrupt.

    A signal that is ignored, as SIGHUP is under `nohup`, or that has a custom handler, is left
    alone.
    """
    usual = (signal.SIG_DFL, signal.default_int_handler)
    _state.received, _state.may_raise = False, True
    taken = {n: signal.signal(n, _on_signal) for n in _SIGNALS if signal.getsignal(n) in usual}
    try:
        yield
    finally:
        _state.may_raise = False
        for number, handler in taken.items():
            signal.signal(number, handler)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Defer the KeyboardInterrupt of any signal until this context exits."""
    before, _state.may_raise = _state.may_raise, False
    try:
        yield
    finally:
        _state.may_raise = before
    _raise_once()
