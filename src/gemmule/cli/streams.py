"""The standard streams, in whatever state a shell leaves them."""

import errno
import io
import os
import sys


def prepare() -> None:
    _stand_in_for_closed()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a legacy code page would crash on the first emoji
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace")
    if sys.platform == "win32":  # its old console shows escape codes as text
        import colorama

        # colorama's just_fix_windows_console would leave streams there that can only write.
        for name in ("stdout", "stderr"):
            console = colorama.AnsiToWin32(getattr(sys, name))
            if console.convert:
                setattr(sys, name, console.stream)


def _stand_in_for_closed() -> None:
    """Or else the next file that is opened would get the descriptor. A result is not thrown away: writing it fails."""
    for name, mode, access in (("stdin", "r", os.O_RDONLY), ("stdout", "w", os.O_RDONLY), ("stderr", "w", os.O_WRONLY)):
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, access)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, open(descriptor, mode, closefd=False))  # noqa: SIM115


def explained(error: OSError) -> str:
    if error.errno == errno.EBADF and not error.filename:
        return "Cannot print the result: stdout is closed. To discard it, redirect it to the null device."
    return f"{error.filename or 'Input or output failed'}: {error.strerror or error}."


def drop_unwritten() -> None:
    """Python would try once more as it exits, and print that failure."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
