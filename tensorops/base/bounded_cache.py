"""A cache of bounded weight whose hits cost one look-up."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Generic, TypeVar

from tensorops.base.forking import new_lock

Kept = TypeVar("Kept")


@dataclass(slots=True)
class _Slot(Generic[Kept]):
    value: Kept
    weight: int
    is_used: bool = False


class BoundedCache(Generic[Kept]):
    """Drops its oldest entries, but spares those that were used since it last looked at them. Any thread may use it.

    Unlike `lru_cache`, it lets entries differ in weight, and lets the caller decide what is worth keeping.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity, self.weight, self._lock = capacity, 0, new_lock()
        self._slots: OrderedDict[object, _Slot[Kept]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._slots)

    def get(self, key: object) -> Kept | None:
        slot = self._slots.get(key)
        if slot is None:
            return None
        slot.is_used = True
        return slot.value

    def add(self, key: object, value: Kept, weight: int = 1) -> Kept:
        """Keep the value unless the key has one, and return the value that it has then."""
        with self._lock:
            slot = self._slots.setdefault(key, new := _Slot(value, weight))
            self.weight += weight if slot is new else 0
            while self.weight > self._capacity and self._slots:
                oldest_key, oldest = self._slots.popitem(last=False)
                if oldest.is_used or (oldest is new and self._slots and weight <= self._capacity):
                    oldest.is_used, self._slots[oldest_key] = False, oldest
                else:
                    self.weight -= oldest.weight
            return slot.value

    def clear(self) -> None:
        with self._lock:
            self._slots, self.weight = OrderedDict(), 0
