"""mmengine has one default scope for the process. Threads that want the same one share it."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from mmengine.registry import DefaultScope


class _Scopes:
    def __init__(self) -> None:
        self._queue, self._changed = threading.Lock(), threading.Condition()
        self._opened, self._users = ExitStack(), 0
        self._key: object = None

    @contextmanager
    def __call__(self, name: str | None, *, alone: bool = False) -> Iterator[None]:
        key = object() if alone else name
        # Whoever waits holds the queue, or a steady flow in one scope would shut it out.
        with self._queue, self._changed:
            self._changed.wait_for(lambda: not self._users or self._key == key)
            if not self._users:
                self._opened.enter_context(DefaultScope.overwrite_default_scope(name))
            self._key, self._users = key, self._users + 1
        try:
            yield
        finally:
            with self._changed:
                self._users -= 1
                if not self._users:
                    self._opened.close()
                    self._changed.notify_all()


in_scope = _Scopes()
