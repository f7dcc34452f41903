"""The memory for a call's intermediate buffers. Programs share it, so that it stays mapped and cached."""

import weakref

from mnnjax.frontend.io.memory import allocate_aligned


class Arena:
    def __init__(self, byte_count: int) -> None:
        self._memory = allocate_aligned(byte_count)
        self.address, self.byte_count = self._memory.ctypes.data, byte_count


_idle_arenas: list[Arena] = []
release_arena = _idle_arenas.append


def acquire_arena(byte_count: int) -> Arena:
    """Return an arena that no other call uses. It grows by a margin, so growing inputs seldom replace it."""
    try:
        if (arena := _idle_arenas.pop()).byte_count >= byte_count:
            return arena
        byte_count = max(byte_count, arena.byte_count * 5 // 4)
        del arena
    except IndexError:
        pass
    return Arena(byte_count)


def free_arenas_with(program: object) -> None:
    """Free the idle arenas when `program` is freed, since it may have decided their size."""
    weakref.finalize(program, _idle_arenas.clear)
