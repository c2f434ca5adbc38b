"""The names of a model store, which are Ollama's: [[HOST/]NAMESPACE/]MODEL[:TAG], in any case."""

import re
from dataclasses import dataclass

from gemmule.core.errors import OptionError

DEFAULT_HOST = "registry.ollama.ai"
DEFAULT_NAMESPACE = "library"
DEFAULT_TAG = "latest"
HUB_HOSTS = ("hf.co", "huggingface.co")

_PART = r"\w[\w.-]{0,95}"
_NAME = re.compile(
    rf"(?:(?:(?:https?://)?(?P<host>{_PART}(?::\d{{1,5}})?)/)?(?P<namespace>{_PART})/)?"
    rf"(?P<model>{_PART})(?::(?P<tag>{_PART}))?",
    re.ASCII,
)


@dataclass(frozen=True)
class ModelName:
    host: str
    namespace: str
    model: str
    tag: str

    @staticmethod
    def parse(text: str) -> "ModelName | None":
        match = _NAME.fullmatch(text.strip())
        if match is None:
            return None
        host = (match["host"] or DEFAULT_HOST).lower()
        host = DEFAULT_HOST if host == "ollama.com" else host  # as pasted from a model's page
        return ModelName(host, match["namespace"] or DEFAULT_NAMESPACE, match["model"], match["tag"] or DEFAULT_TAG)

    @staticmethod
    def of(text: str) -> "ModelName":
        name = ModelName.parse(text)
        if name is None:
            raise OptionError(
                f"{text!r:.200} is an invalid model name. Write NAME or NAME:TAG, each of up to 96 letters, digits, "
                "dots, dashes and underscores."
            )
        return name

    @property
    def key(self) -> str:
        return str(self).lower()

    @property
    def is_official(self) -> bool:
        return (self.host, self.namespace.lower()) == (DEFAULT_HOST, DEFAULT_NAMESPACE)

    def __str__(self) -> str:
        host = "" if self.host == DEFAULT_HOST else f"{self.host}/"
        return f"{self.model}:{self.tag}" if self.is_official else f"{host}{self.namespace}/{self.model}:{self.tag}"
