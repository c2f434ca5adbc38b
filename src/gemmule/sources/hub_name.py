"""The ways to name a model on the hub: ORG/REPO[@REVISION][:TAG], or the address of one of its pages."""

import re
from dataclasses import dataclass
from urllib.parse import parse_qs, unquote

DEFAULT_REVISION = "main"

_REPO = r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
_HOST = r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/"
_NAME = re.compile(rf"(?:{_HOST})?{_REPO}(?:@(?P<revision>[\w./-]+))?(?:/|:(?P<tag>[\w./-]+))?", re.ASCII)
_PAGE = re.compile(
    rf"(?:{_HOST})?{_REPO}"
    r"(?:/(?:tree|blob|resolve)/(?P<revision>refs/(?:pr|convert)/[\w.-]+|[\w.%-]+)(?:/(?P<path>[^?#]*))?|/)?"
    r"(?:\?(?P<query>[^#]*))?(?:#.*)?",
    re.ASCII,
)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".json", ".sbs")


@dataclass(frozen=True)
class HubName:
    repo: str
    revision: str = DEFAULT_REVISION
    tag: str | None = None
    path: str = ""  # of a file or a folder in the repository

    @staticmethod
    def parse(text: str) -> "HubName | None":
        """None for what can only be a local path."""
        match = _NAME.fullmatch(text) or _PAGE.fullmatch(text)
        if match is None or match["repo"].endswith(_FILE_SUFFIXES):
            return None
        parts = match.groupdict()
        shown = parse_qs(parts.get("query") or "").get("show_file_info", [""])[0]  # a model page's link to a GGUF
        revision = unquote(parts["revision"] or DEFAULT_REVISION).strip("/")
        path = (unquote(parts.get("path") or "") or shown).strip("/")
        if ".." in f"{revision}/{path}".split("/") or not revision or "\0" in revision:
            return None
        return HubName(match["repo"], revision, parts.get("tag"), path)

    def __str__(self) -> str:
        return self.repo if self.revision == DEFAULT_REVISION else f"{self.repo}@{self.revision}"
