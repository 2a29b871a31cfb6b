"""Keeps the process alive if a memory-mapped file is truncated, or is replaced on NFS.

Reading a page that its file no longer has raises SIGBUS in the middle of a torch kernel, where no
Python signal handler can run. The handler here is installed with `sigaction`. It maps zero pages
over the file, so that the read continues, and sets `Mapping.lost`. The caller must then discard
whatever it computed from the file.
"""

import ctypes
import mmap
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

# Linux's values, which are the same on x86-64 and Arm.
_SA_SIGINFO, _MAP_FIXED, _MAP_NORESERVE = 4, 0x10, 0x4000


class _SignalInfo(ctypes.Structure):
    _fields_ = (("codes", ctypes.c_int * 3), ("address", ctypes.c_size_t))


_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(_SignalInfo), ctypes.c_void_p)


class _SignalAction(ctypes.Structure):
    _fields_ = (
        ("handler", _Handler),
        ("mask", ctypes.c_ulong * 16),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


@dataclass(eq=False)
class Mapping:
    addresses: range
    lost: bool = False  # whether the handler has replaced the file's pages with zeros


_libc = ctypes.CDLL(None)
_libc.mmap.argtypes = (*[ctypes.c_size_t] * 2, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.mmap.restype = ctypes.c_size_t
_watched: list[Mapping] = []
_previous = _SignalAction()


def _on_bus_error(number: int, info: Any, context: int) -> None:
    for mapping in _watched:
        if info.contents.address in mapping.addresses:
            mapping.lost, start = True, mapping.addresses.start
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED | _MAP_NORESERVE
            access = mmap.PROT_READ | mmap.PROT_WRITE
            if _libc.mmap(start, len(mapping.addresses), access, flags, -1, 0) == start:
                return
    # The address is in no watched mapping, or remapping failed. Restore the previous handler, which
    # gets the signal when the instruction is retried.
    _libc.sigaction(number, ctypes.byref(_previous), None)


_HANDLER = _Handler(_on_bus_error)


@contextmanager
def watched(memory: mmap.mmap) -> Iterator[Mapping]:
    """Within this context, a SIGBUS in `memory`, a writable file mapping, is not fatal."""
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    mapping = Mapping(range(start, start + len(memory)))
    if not _watched:
        ours = _SignalAction(handler=_HANDLER, flags=_SA_SIGINFO)
        _libc.sigaction(signal.SIGBUS, ctypes.byref(ours), ctypes.byref(_previous))
    _watched.append(mapping)
    try:
        yield mapping
    finally:
        _watched.remove(mapping)
        if not _watched:
            _libc.sigaction(signal.SIGBUS, ctypes.byref(_previous), None)
