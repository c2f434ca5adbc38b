"""The server as an application for another host, such as Ray Serve."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from gemmule.core.errors import OptionError


def asgi_app(
    *models: str,
    api_key: str | None = None,
    allow_hosts: Sequence[str] = (),
    allow_origins: Sequence[str] = (),
    max_queue: int = 512,
    memory: int | str | None = None,
    **options: Any,
) -> Callable[[Any, Any, Any], Awaitable[None]]:
    """What `gemmule serve` runs, with the options of `load`. The ASGI lifespan loads the first model and frees all."""
    from gemmule.server import app, settings  # slow to import

    if not models:
        raise OptionError("asgi_app needs at least one model.")
    if api_key is not None and not api_key.strip():
        raise OptionError("api_key is empty, which would leave the server open. Give a key, or leave it out.")
    for name in options.keys() - set(settings.LOAD_OPTIONS):
        raise OptionError(f"There is no option {name!r}. Those of load are: {', '.join(settings.LOAD_OPTIONS)}.")
    hosts, origins = ([names] if isinstance(names, str) else names for names in (allow_hosts, allow_origins))
    chosen = settings.Settings(
        settings.model_settings(map(str, models), options),
        api_key=api_key and api_key.strip(),
        allowed_hosts=hosts,
        allowed_origins=origins,
        max_queue=max_queue,
        memory=memory,
    )
    return app.Application(chosen)
