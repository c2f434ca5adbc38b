"""A long list of generations, of which only a window is in the engine, and in memory, at any time."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from queue import SimpleQueue
from typing import Any

from gemmule.core.errors import OptionError, PromptError, StateError
from gemmule.core.notices import notices
from gemmule.runtime.requests import Generation
from gemmule.runtime.results import Completion
from gemmule.runtime.runner import Runner
from gemmule.runtime.stream import Stream

WINDOW = 128  # requests: twice as many as run at once, so that the engine never waits for the next
WINDOW_BYTES = 256 << 20  # of their images', sounds' and videos' embeddings


def item_list(items: Any, call: str, noun: str) -> list[Any]:
    # A loop over a dict or a data frame would give its keys.
    if isinstance(items, str | bytes | Mapping) or hasattr(items, "columns") or not isinstance(items, Iterable):
        raise PromptError(f"{call} takes a list of {noun}, not a {type(items).__name__}.")
    return list(items)


def media_for_each(count: int, noun: str, **media: Any) -> Callable[[int], dict[str, Any]]:
    """Gives an item's own, by its index."""
    columns = {}
    for name, given in media.items():
        if given is not None:
            columns[name] = [given] if isinstance(given, str | bytes) or not isinstance(given, Iterable) else [*given]
            if len(columns[name]) != count:
                raise OptionError(f"{name} has {len(columns[name])} items for {count} {noun}. Give one for each.")
    return lambda index: {name: column[index] for name, column in columns.items()}


def run_many(
    model: Runner, count: int, prepare: Callable[[int], Generation], progress: bool | None
) -> list[Completion]:
    """`progress` None shows a bar only on a terminal or in a notebook."""
    if progress is False:
        return _Window(model, lambda: None).run(count, prepare)
    from tqdm.auto import tqdm  # slow to import

    with tqdm(total=count, unit="answer", disable=False if progress else None) as bar:
        return _Window(model, bar.update).run(count, prepare)


def warn_of_failures(completions: Sequence[Completion], name: str) -> None:
    if failed := [index for index, each in enumerate(completions) if each.finish_reason == "error"]:
        notices.warning(
            '%d of %d %s failed, and have finish_reason "error". The first is %s[%d]: %s',
            *(len(failed), len(completions), name, name, failed[0], completions[failed[0]].error),
        )


class _Window:
    """Answers leave in the order that they end, so a long one holds up no other."""

    def __init__(self, model: Runner, advance: Callable[[], object]) -> None:
        self._model = model
        self._advance = advance
        self._ready: dict[int, Generation] = {}
        self._running: dict[int, Stream] = {}
        self._sizes: dict[int, int] = {}  # of those that are ready or running
        self._ended: SimpleQueue[int] = SimpleQueue()
        self._group = object()  # the whole list has one turn among other callers
        self._results: dict[int, Completion] = {}

    def run(self, count: int, prepare: Callable[[int], Generation]) -> list[Completion]:
        try:
            for index in range(count):
                self._add(index, prepare)
                # Texts go in together. After an encoder's work, there is no reason to wait for more.
                if self._is_full() or self._sizes.get(index):
                    self._submit()
                while self._is_full() or not self._ended.empty():
                    self._collect()
            self._submit()
            while self._running:
                self._collect()
        finally:
            for stream in self._running.values():
                stream.cancel()
        return [self._results[index] for index in range(count)]

    def _is_full(self) -> bool:
        return len(self._sizes) >= WINDOW or sum(self._sizes.values()) > WINDOW_BYTES

    def _add(self, index: int, prepare: Callable[[int], Generation]) -> None:
        try:
            request = self._ready[index] = prepare(index)
        except Exception as error:
            self._fail(index, error)
            return
        request.group = self._group
        ended = self._ended
        request.on_end = lambda _: ended.put(index)
        self._sizes[index] = 0 if request.prompt.embeddings is None else request.prompt.embeddings.nbytes

    def _submit(self) -> None:
        ready, self._ready = self._ready, {}
        self._running.update(zip(ready, self._model._start(list(ready.values())), strict=True))

    def _collect(self) -> None:
        index = self._ended.get()
        del self._sizes[index]
        try:
            self._results[index] = self._running.pop(index).result()
        except Exception as error:
            self._fail(index, error)
        else:
            self._advance()

    def _fail(self, index: int, error: Exception) -> None:
        if isinstance(error, StateError):  # no fault of this item's
            raise error
        self._results[index] = Completion(finish_reason="error", error=str(error) or type(error).__name__)
        self._advance()
