"""A response's tools, as the flat list that a model is offered."""

from collections.abc import Sequence
from typing import Any

from gemmule.server.errors import ApiError


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


class ResponseTools:
    def __init__(self, given: Sequence[dict[str, Any]]) -> None:
        self.offered: list[dict[str, Any]] = []
        self.left_out: list[str] = []
        self._names: dict[str, dict[str, str]] = {}
        for index, tool in enumerate(given):
            match tool:
                case {"type": "namespace", "name": str(namespace), "tools": [*members]}:
                    self._add_namespace(namespace, tool.get("description"), members, f"tools[{index}]")
                # Codex offers this to every server. It may search the server's own index alone, and there is none.
                case {"type": "web_search", "external_web_access": False}:
                    self.left_out.append("web_search")
                case _:
                    self.offered.append(tool)

    def names(self, called: str) -> dict[str, str]:
        """The fields by which a call's item names its tool."""
        return self._names.get(called, {"name": called})

    def _add_namespace(self, namespace: str, description: Any, members: Sequence[Any], where: str) -> None:
        for index, member in enumerate(members):
            if not (isinstance(member, dict) and isinstance(member.get("name"), str)):
                raise ApiError(400, f"{where}.tools[{index}] needs the field name.", param="tools")
            name = full_name(namespace, member["name"])
            self._names[name] = {"namespace": namespace, "name": member["name"]}
            said = (description if index == 0 else None, member.get("description"))  # the namespace's is said once
            self.offered.append(member | {"name": name, "description": "\n".join(str(each) for each in said if each)})
