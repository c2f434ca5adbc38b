"""Models on Kaggle, through kagglehub's cache."""

import contextlib
import sys
from pathlib import Path

from gemmule.core.errors import HubError, UnsupportedError


def download(handle: str) -> Path:
    try:
        import kagglehub
    except ImportError as error:
        raise UnsupportedError(
            'Kaggle models need the kaggle extra. In gemmule\'s clone, run: pip install ".[kaggle]"'
        ) from error
    try:
        with contextlib.redirect_stdout(sys.stderr):  # kagglehub prints its progress where our results go
            folder = Path(kagglehub.model_download(handle))
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise HubError(
            f"kaggle:{handle} could not be downloaded ({cause}). A handle looks like "
            "google/gemma-2/gemmaCpp/2.0-2b-it-sfp. Accept the model's licence on Kaggle, and set KAGGLE_API_TOKEN."
        ) from error
    return _innermost(folder)


def _innermost(folder: Path) -> Path:
    """Archives often wrap their files in folders."""
    entries = list(folder.iterdir()) if folder.is_dir() else []
    return _innermost(entries[0]) if len(entries) == 1 and entries[0].is_dir() else folder
