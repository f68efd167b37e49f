"""Locks that a forked child finds free. The thread that held one does not exist there, and would never release it."""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

Value = TypeVar("Value")

_every: weakref.WeakSet[Lock] = weakref.WeakSet()


class Lock:
    """Its holder may take it again. What it guards must be whole between any two statements."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _every.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Lock, ()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


class cached_property(functools.cached_property[Value]):
    """Before Python 3.12, the standard one has a lock too."""

    def __init__(self, function: Callable[[Any], Value]) -> None:
        super().__init__(function)
        self.lock = Lock()


def _free_all() -> None:
    for lock in _every:
        if lock._lock.acquire(blocking=False):  # It is free, or the forking thread holds it and will release it.
            lock._lock.release()
        else:
            lock._lock = threading.RLock()


os.register_at_fork(after_in_child=_free_all)
