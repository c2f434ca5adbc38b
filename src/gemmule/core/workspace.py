"""The memory of the work around the engine: parsing, tokenizing, decoding, and what a prompt holds until it ends."""

from gemmule.core.budget import Budget
from gemmule.core.errors import OutOfMemoryError
from gemmule.core.machine import available_memory, own_memory

DEFAULT_BYTES = 256 << 20
UNCOUNTED_BYTES = 256 << 10  # less than this never waits


class Workspace(Budget):
    def __init__(self) -> None:
        super().__init__(DEFAULT_BYTES, self.check_room)
        self.ceiling: int | None = None  # of the whole process

    def check_room(self, byte_count: int) -> None:
        room = available_memory()
        cure = "Send less at once, or free memory."
        if self.ceiling is not None and self.ceiling - own_memory() < room:
            room = max(0, self.ceiling - own_memory())
            cure = "Send less at once, or raise --memory."
        if byte_count > room:
            needed = f"{byte_count / 1e6:.0f} MB of memory"
            raise OutOfMemoryError(f"This input needs {needed}, but {room / 1e6:.0f} MB is left. {cure}")


WORKSPACE = Workspace()
