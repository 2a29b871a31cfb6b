"""Keeps a mapped file that is cut short, or replaced on NFS, from killing the process.

Reading a page that its file no longer has raises SIGBUS in the middle of a torch kernel, where no
Python signal handler can run. This handler maps zeros over the file, so that the read goes on, and
notes that it did. The reader must then throw away what it made.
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
    lost: bool = False  # whether zeros have taken the file's place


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
    # The fault is not ours. It comes again on return, and meets the handler from before.
    _libc.sigaction(number, ctypes.byref(_previous), None)


_HANDLER = _Handler(_on_bus_error)


@contextmanager
def watched(memory: mmap.mmap) -> Iterator[Mapping]:
    """Meanwhile, reading this writable mapping of a file is never fatal."""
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
