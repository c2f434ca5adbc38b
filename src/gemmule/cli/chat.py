"""The terminal chat."""

import os
import sys
from pathlib import Path
from typing import Any

from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

import gemmule
from gemmule.cli.output import complain, note, prefill_progress, print_figures, print_stream

HELP = """\
Enter sends. Alt-Enter, or a \\ before Enter, starts a new line; pasted lines stay together.
Up and Down recall earlier input. Ctrl-C stops an answer.
/image FILE, /audio FILE and /video FILE add one to the next message.
/clear forgets the conversation. /exit or Ctrl-D leaves."""
_RECORDINGS = {"/audio ": ("audio", "sound"), "/video ": ("videos", "video")}


def chat(
    model: gemmule.Model, system: str | None, raw: bool, media: dict[str, list[Any]], sampling: dict[str, Any]
) -> None:
    """With `raw`, each input is continued by itself. `media`, by their keywords, go with the first message."""
    conversation = model.conversation(system)
    session = PromptSession[str](
        ">>> ",
        multiline=True,
        prompt_continuation="... ",
        key_bindings=_keys(),
        history=_history(),
        output=create_output(sys.stdout if sys.stdout.isatty() else sys.stderr),
    )
    note(f"{model.name}, context {model.context} tokens. /help lists the keys.")
    while True:
        try:
            text = session.prompt()
            match text.strip():
                case "":
                    continue
                case "/exit" | "/quit" | "/bye":
                    return
                case "/help" | "/?":
                    note(HELP)
                case "/clear":
                    conversation.reset()
                    note("Forgot the conversation.")
                case command if command.startswith("/image "):
                    media["images"].append(model.encode_image(_typed_path(command.removeprefix("/image "))))
                    note("The image goes with your next message.")
                case command if command.startswith(tuple(_RECORDINGS)):
                    name, _, path = command.partition(" ")
                    keyword, noun = _RECORDINGS[f"{name} "]
                    added: dict[str, Any] = {keyword: [_typed_path(path)]}
                    model.tokenize_chat("", **added)  # what it cannot take is refused now
                    media[keyword] += added[keyword]
                    note(f"The {noun} goes with your next message.")
                case _:
                    with prefill_progress() as progress:
                        start = model.stream if raw else conversation.stream
                        attached: dict[str, Any] = media
                        media = {keyword: [] for keyword in media}
                        stream = start(text, **attached, on_prefill=progress, **sampling)
                        completion = print_stream(stream)
                    print_figures(completion, model.context)
        except EOFError:
            return
        except KeyboardInterrupt:
            note("Stopped. Ctrl-D leaves.")
        except (gemmule.PromptError, gemmule.UnsupportedError) as error:
            complain(str(error))


def _typed_path(text: str) -> str:
    """Terminals quote or escape the path of a file that is dropped on them."""
    text = text.strip()
    return text if os.path.exists(text) else text.strip("'\"").replace("\\ ", " ")  # noqa: PTH110 (never raises)


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter")
    def _send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.document.text_before_cursor.endswith("\\"):
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def _new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return keys


def _history() -> History:
    """A file that only its owner can read. GEMMULE_HISTORY moves it, and turns it off when empty."""
    try:
        state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
        name = os.environ.get("GEMMULE_HISTORY", state / "gemmule" / "history")
        if not name:
            return InMemoryHistory()
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        os.close(os.open(name, os.O_CREAT | os.O_RDWR, 0o600))
    except (OSError, RuntimeError):
        return InMemoryHistory()
    return FileHistory(name)
