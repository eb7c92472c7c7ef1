"""Finding a storage that has been received before, without keeping it alive."""

import os
import threading
import weakref
from typing import Any

from gputwin.cuda._storage import Storage

_LEAST_LIMIT = 128


class StorageWeakRef:
    """A weak reference to one of gputwin's storages, or to the memory of one of PyTorch's."""

    __module__ = "gputwin.multiprocessing.reductions"

    def __init__(self, storage: Any) -> None:
        self._own = weakref.ref(storage) if isinstance(storage, Storage) else None
        if self._own is None:
            self._kind = type(getattr(storage, "_untyped_storage", storage))
            self._pointer: int = storage._weak_ref()
            weakref.finalize(self, self._kind._free_weak_ref, self._pointer).atexit = False

    def expired(self) -> bool:
        return self._own() is None if self._own else bool(self._kind._expired(self._pointer))

    def _get(self) -> Any:
        return self._own() if self._own else self._kind._new_with_weak_ptr(self._pointer)


class SharedCache(dict[Any, StorageWeakRef]):
    """Weak references by key. Dead ones are dropped whenever the cache has doubled."""

    __module__ = "gputwin.multiprocessing.reductions"

    def __init__(self) -> None:
        super().__init__()
        self.limit = _LEAST_LIMIT
        self._locks: dict[int, Any] = {}

    def get(self, key: Any) -> StorageWeakRef | None:  # type: ignore[override]
        return super().get(key)

    def __setitem__(self, key: Any, reference: StorageWeakRef) -> None:
        with self._lock():
            super().__setitem__(key, reference)
            if len(self) > self.limit:
                self.free_dead_references()

    def free_dead_references(self) -> None:
        with self._lock():
            for key in [key for key, reference in self.items() if reference.expired()]:
                del self[key]
            self.limit = max(_LEAST_LIMIT, 2 * len(self))

    def _lock(self) -> Any:
        """A forked child must not inherit a lock that another thread holds."""
        return self._locks.setdefault(os.getpid(), threading.RLock())


shared_cache = SharedCache()
