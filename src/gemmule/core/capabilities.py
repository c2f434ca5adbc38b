"""What a model can be asked for. Front ends go by this, and never by a model's family."""

from typing import Literal

Capability = Literal["completion", "chat", "vision", "tools", "thinking", "detection"]
Capabilities = frozenset[Capability]
