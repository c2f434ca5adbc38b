"""Ollama's API."""

from datetime import UTC, datetime


def timestamp(seconds: float) -> str:
    """With a zone, or Ollama's own client fails."""
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")
