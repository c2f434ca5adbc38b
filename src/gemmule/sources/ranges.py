"""A piece of a remote file, for reading headers before a download."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import httpx2


def read_range(reply: "httpx2.Response", start: int, count: int) -> bytearray:
    """From a streamed reply to a request for that range. Fewer bytes come if the file ends first."""
    reply.raise_for_status()
    skip = 0 if reply.status_code == 206 else start  # a mirror may ignore the range
    data = bytearray()
    for chunk in reply.iter_bytes():
        data += chunk
        if len(data) >= skip + count:
            break
    return data[skip : skip + count]
