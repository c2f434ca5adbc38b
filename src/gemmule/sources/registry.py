"""Ollama's registry, or any other that speaks the pulling half of the OCI distribution API without a login."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import urlsplit

import httpx2
import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from gemmule.core.errors import HubError, UnsupportedError
from gemmule.core.files import WeightFile
from gemmule.core.version import __version__
from gemmule.sources import catalogue, manifest
from gemmule.sources.catalogue import Entry, NoSuchModelError
from gemmule.sources.download import STALL_SECONDS, Download, Progress, Report
from gemmule.sources.layers import StoredModel
from gemmule.sources.located import Located
from gemmule.sources.manifest import FOLDER_KINDS, HUB_KINDS, Layer, of_kind
from gemmule.sources.model_name import DEFAULT_HOST, ModelName
from gemmule.sources.ranges import read_range
from gemmule.sources.store import changing

MAX_MANIFEST_BYTES = 4 << 20
USER_AGENT = f"ollama/0.24.0 gemmule/{__version__}"  # the registry withholds newer models from older clients


def _base_url(name: ModelName, insecure: bool) -> str:
    if name.host != DEFAULT_HOST:
        return f"{'http' if insecure else 'https'}://{name.host}"
    chosen = os.environ.get("GEMMULE_REGISTRY", "").strip().rstrip("/") or DEFAULT_HOST
    if chosen.lower() == "off":
        raise NoSuchModelError(f"{name} is not stored, and GEMMULE_REGISTRY=off forbids pulling it.")
    return chosen if "://" in chosen else f"https://{chosen}"


@dataclass(frozen=True)
class _Repository:
    name: ModelName
    url: str

    @staticmethod
    def of(name: ModelName, insecure: bool = False) -> "_Repository":
        return _Repository(name, f"{_base_url(name, insecure)}/v2/{name.namespace}/{name.model}")

    @contextmanager
    def client(self) -> Iterator[httpx2.Client]:
        try:
            is_local = urlsplit(self.url).hostname in ("localhost", "127.0.0.1", "::1")  # no proxy could reach it
            options = {"timeout": STALL_SECONDS, "follow_redirects": True, "trust_env": not is_local}
            with httpx2.Client(headers={"User-Agent": USER_AGENT}, **options) as client:  # type: ignore[arg-type]
                yield client
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise self._explained(error) from error

    def _explained(self, error: Exception) -> Exception:
        place = self.url.partition("/v2/")[0]
        status = error.response.status_code if isinstance(error, httpx2.HTTPStatusError) else None
        if status == 404:
            return NoSuchModelError(f"The model {self.name} was not found at {place}. Check its name and its tag.")
        if status in (401, 403):
            return HubError(f"{place} refuses access to {self.name}. Check the name: gemmule pulls no private models.")
        cause = f"it answered {status}" if status else str(error) or type(error).__name__
        return HubError(f"{self.name} cannot be pulled from {place} ({cause}). Check the name and the connection.")

    def read(self, path: str, start: int, count: int, headers: dict[str, str]) -> bytes:
        with self.client() as client, client.stream("GET", f"{self.url}/{path}", headers=headers) as reply:
            return bytes(read_range(reply, start, count))

    def model(self) -> tuple[StoredModel, bytes]:
        """With its manifest. Blobs that are not in a store yet are read from the registry, piece by piece."""
        content = self.read(f"manifests/{self.name.tag}", 0, MAX_MANIFEST_BYTES + 1, {"Accept": manifest.MEDIA_TYPE})
        if len(content) > MAX_MANIFEST_BYTES:
            raise HubError(f"The manifest of {self.name} is over the limit of {MAX_MANIFEST_BYTES:,} bytes.")
        layers = manifest.parse(Path(f"The manifest of {self.name}"), content)
        if of_kind(layers, *FOLDER_KINDS, *HUB_KINDS):  # they would name this machine's files
            raise UnsupportedError(f"{self.name} has layers that only a local store may have. Use a plain GGUF model.")
        sizes = {layer.blob: layer.size for layer in layers}
        root = catalogue.own_root()

        def open_anywhere(path: Path) -> WeightFile:
            is_here = path.is_file() and path.stat().st_size == sizes[path.name]
            return WeightFile.open(path) if is_here else _RemoteBlob(path, sizes[path.name], self)

        path = catalogue.manifest_path(root, self.name)
        return StoredModel(str(self.name), root, path, layers, open_anywhere), content


@dataclass(frozen=True)
class _RemoteBlob(WeightFile):
    repository: _Repository

    def read(self, offset: int, count: int) -> NDArray[np.uint8]:
        span = {"Range": f"bytes={offset}-{offset + count - 1}"}
        data = self.repository.read(f"blobs/{self.path.name.replace('-', ':')}", offset, count, span) if count else b""
        self.require(offset + count, "the data being read", actual=offset + len(data))
        return np.frombuffer(data, np.uint8)


def describe(name: ModelName) -> Located:
    """A model that stays in the registry, for a caller that reads headers alone."""
    return _Repository.of(name).model()[0].located()


def pull(name: ModelName, check: Callable[[Located], object], report: Report, insecure: bool = False) -> Entry:
    """`check` raises for a model that cannot run, before its weights are fetched."""
    repository = _Repository.of(name, insecure)
    report(Progress("pulling manifest"))
    model, content = repository.model()
    with changing() as change, repository.client() as client:

        def bring(layer: Layer) -> None:
            url = f"{repository.url}/blobs/{layer.digest}"
            download = Download(client, url, layer.blob.removeprefix("sha256-"), layer.size, str(name))
            if change.has(layer.blob, layer.size):
                report(download.progress(layer.size))
                return
            partial = change.root / "partial" / layer.blob
            download.save(partial, change.blob(layer.blob), FileLock(f"{partial}.lock"), report)

        for layer in model.layers:
            change.adopt(layer.blob, layer.size)
        check(replace(model.located(), mmproj=None, drafter=None))  # the model runs without these
        for layer in model.layers:
            bring(layer)
        report(Progress("writing manifest"))
        return change.commit(name, content)
