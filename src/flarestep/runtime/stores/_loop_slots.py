import asyncio
import weakref


class LoopSlots:
    """A semaphore for each event loop that a store is used from."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._slots: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore]
        self._slots = weakref.WeakKeyDictionary()

    def here(self) -> asyncio.Semaphore:
        if (slots := self._slots.get(loop := asyncio.get_running_loop())) is None:
            slots = self._slots[loop] = asyncio.Semaphore(self._size)
        return slots
