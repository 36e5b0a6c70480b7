"""The books of the simulated GPUs: their memory, which they share, and what has been asked of them."""

import threading
import weakref
from collections import Counter
from contextlib import contextmanager

import torch


class Card:
    def __init__(self):
        self.total, self.fraction, self.used, self.peak = 24 << 30, 1.0, 0, 0
        self.counts = Counter()
        """Of "operators", "syncs", "launches" of Triton kernels, "bytes_up" and "bytes_down" the bus."""
        self.opened = set()
        """The devices on which a real driver would have made a context."""
        self._storages, self._thread = set(), threading.local()

    @property
    def current(self):
        return getattr(self._thread, "index", 0)

    def select(self, index):
        """Make a device this thread's current one. Returns the one before; -1 stands for no change."""
        if index < 0:
            return -1
        previous, self._thread.index = self.current, index
        return previous

    def hold(self, storage):
        key, size = storage._cdata, storage.nbytes()
        if key in self._storages:
            return
        if self.used + size > self.total * self.fraction:
            self.counts["shortages"] += 1
            raise torch.OutOfMemoryError("CUDA out of memory (simulated)")
        self._storages.add(key)
        self.used += size
        self.peak = max(self.peak, self.used)
        weakref.finalize(storage, self._release, key, size).atexit = False

    def _release(self, key, size):
        self._storages.discard(key)
        self.used -= size

    @contextmanager
    def counting(self):
        """Gives a Counter, which at the block's end holds what happened within it."""
        before, counted = self.counts.copy(), Counter()
        yield counted
        counted.update(self.counts - before)

    @contextmanager
    def leaving(self, free):
        """Within the block, only so many more bytes can be allocated."""
        total, self.total = self.total, self.used + free
        try:
            yield
        finally:
            self.total = total


card = Card()
