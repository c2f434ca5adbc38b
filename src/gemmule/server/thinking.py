"""Efforts of reasoning, as every API names them. A model here knows no efforts, so they become budgets."""

_BUDGETS = {"low": 1024, "medium": 8192}  # tokens of thought; higher efforts have no limit


def thinks(effort: str | None) -> bool | None:
    return None if effort is None else effort not in ("none", "minimal")


def budget(stated: int | None, effort: str | None) -> int | None:
    return _BUDGETS.get(effort or "") if stated is None else stated
