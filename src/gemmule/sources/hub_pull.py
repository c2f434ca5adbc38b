"""Pulling from the hub into its own cache. Its library neither resumes a killed download nor checks a digest."""

import re
from pathlib import Path

import huggingface_hub as hf
from filelock import FileLock
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from gemmule.sources.download import Download, Report
from gemmule.sources.hub import explained, repo_folder
from gemmule.sources.hub_name import HubName


def bring(name: HubName, file: str, report: Report) -> None:
    """A large file goes where the library will find it. Only those have a SHA-256 on the hub."""
    url = hf.hf_hub_url(name.repo, file, revision=name.revision)
    folder = repo_folder(name.repo)
    with explained(name.repo):
        found = hf.get_hf_file_metadata(url)
        if not (found.etag and found.size and re.fullmatch(r"[0-9a-f]{64}", found.etag)):
            return
        download = Download(hf.get_session(), url, found.etag, found.size, name.repo, build_hf_headers())
        if (folder / "snapshots" / str(found.commit_hash) / file).exists():
            report(download.progress(found.size))
            return
        blob = folder / "blobs" / found.etag
        lock = Path(hf.constants.HF_HUB_CACHE) / ".locks" / folder.name / f"{found.etag}.lock"  # the library's own
        for each in (blob, lock):
            each.parent.mkdir(parents=True, exist_ok=True)
        download.save(blob.with_suffix(".incomplete"), blob, FileLock(lock), report)
