"""Models on the Hugging Face Hub: only the files needed, through the hub's own cache."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import huggingface_hub as hf
import numpy as np
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from numpy.typing import NDArray

from gemmule.core import file_names
from gemmule.core.errors import GemmuleError, HubError
from gemmule.core.files import WeightFile
from gemmule.core.settings import Settings
from gemmule.sources.choice import DEFAULT_TAGS, choose_mmproj, choose_weights
from gemmule.sources.drafters import choose_drafter
from gemmule.sources.located import Located

TIMEOUT_SECONDS = 10

_SMALL_FILES = (
    file_names.CONFIG,
    file_names.ADAPTER_CONFIG,
    *file_names.TEXT_SETTINGS_FILES,
    *file_names.PROCESSOR_FILES,
)


@dataclass(frozen=True)
class _RemoteFile(WeightFile):
    repo: str
    url: str

    def read(self, offset: int, count: int) -> NDArray[np.uint8]:
        headers = {**build_hf_headers(), "Range": f"bytes={offset}-{offset + count - 1}"}
        with (
            _explained(self.repo),
            hf.get_session().stream("GET", self.url, headers=headers, timeout=TIMEOUT_SECONDS) as reply,
        ):
            reply.raise_for_status()
            start = 0 if reply.status_code == 206 else offset  # a mirror may ignore the range
            data = bytearray()
            for chunk in reply.iter_bytes():
                data += chunk
                if len(data) >= start + count:
                    break
            return np.frombuffer(data, np.uint8, count, start)


def fetch(repo: str, tag: str | None, weights: bool, check_config: Callable[[Settings], object]) -> Located:
    """The model in the cache. Without `weights`, they stay on the hub, and their headers are read from there."""
    try:
        with _explained(repo):
            listing = hf.HfApi().model_info(repo, timeout=TIMEOUT_SECONDS)
    except HubError:
        folder = _cached_snapshot(repo)
        if folder is None:
            raise
        present = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
        cached = choose_weights(f"The offline copy of {repo}", present, tag, DEFAULT_TAGS)[0]
        return Located.within(folder, cached, choose_mmproj(present, cached), choose_drafter(present, cached))

    files = [sibling.rfilename for sibling in listing.siblings or ()]
    chosen = large = choose_weights(repo, files, tag, DEFAULT_TAGS)
    mmproj = choose_mmproj(files, chosen[0])
    drafter = choose_drafter(files, chosen[0])
    if not chosen[0].lower().endswith(".gguf"):
        # Small files come first: an unsupported model stops here, and a cached copy with weights is a whole one.
        small = [name for name in _SMALL_FILES if name in files]
        folder = _download(repo, small + [name for name in chosen if name == file_names.SHARD_INDEX])
        if file_names.CONFIG in small:
            check_config(Settings.read(folder / file_names.CONFIG))
        if weights:
            _download(repo, [name for name in file_names.TOKENIZER_FILES if name in files][:1])
        if chosen == [file_names.SHARD_INDEX]:
            large = file_names.shard_names(folder / file_names.SHARD_INDEX)
    if weights:
        found = Located.within(_download(repo, [*filter(None, (mmproj, drafter)), *large]), chosen[0], mmproj, drafter)
        return replace(found, fetch=lambda name: _download(repo, [name] if name in files else []))

    folder = _repo_folder(repo) / "snapshots" / str(listing.sha)

    def open_anywhere(path: Path) -> WeightFile:
        if path.exists():
            return WeightFile.open(path)
        url = hf.hf_hub_url(repo, path.relative_to(folder).as_posix())
        with _explained(repo):
            return _RemoteFile(path, hf.get_hf_file_metadata(url).size or 0, repo, url)

    return replace(Located.within(folder, chosen[0], mmproj, drafter), open=open_anywhere)


def fetch_file(repo: str, name: str, repo_type: str = "model") -> Path:
    with _explained(repo):
        return Path(hf.hf_hub_download(repo, name, repo_type=repo_type))


def _download(repo: str, names: Sequence[str]) -> Path:
    with _explained(repo):
        paths = [Path(hf.hf_hub_download(repo, name)) for name in names]
    return paths[0].parents[names[0].count("/")] if paths else Path()


def _repo_folder(repo: str) -> Path:
    return Path(hf.constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"


def _cached_snapshot(repo: str) -> Path | None:
    try:
        folder = _repo_folder(repo) / "snapshots" / (_repo_folder(repo) / "refs" / "main").read_text().strip()
    except OSError:
        return None
    return folder if folder.is_dir() else None


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    access = f"accept its licence at https://huggingface.co/{repo} and log in with `hf auth login`, or set HF_TOKEN"
    try:
        yield
    except GemmuleError:
        raise
    except Exception as error:  # the HTTP client's errors share no base with the hub's
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(cause, errors.GatedRepoError):
            message = f"{repo} is gated. To use it, {access}."
        elif status in (401, 403, 404) or isinstance(cause, errors.HFValidationError):
            message = (
                f"{repo} is no file here, and the Hugging Face Hub has no such model or refuses access to it. "
                f"Check the spelling. If the model is gated or private, {access}."
            )
        elif isinstance(cause, OSError) and cause.errno and not isinstance(cause, ConnectionError):
            message = f"Cannot save {repo} in {hf.constants.HF_HUB_CACHE}: {cause.strerror}. Make room, or set HF_HOME."
        else:
            reason = "HF_HUB_OFFLINE is set" if hf.is_offline_mode() else str(cause).partition("\n")[0]
            message = (
                f"{repo} is no file here, and cannot be fetched from the Hugging Face Hub ({reason}). "
                "Check the name and the connection; once downloaded, a model works offline."
            )
        raise HubError(message) from error
