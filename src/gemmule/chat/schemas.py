"""JSON schemas as callers give them."""

import json
from collections.abc import Mapping
from typing import Any

from gemmule.core.errors import OptionError

Schema = dict[str, Any]

MAX_NESTING = 64  # of objects and lists, so some thirty levels of properties
MAX_CHARACTERS = 1 << 20
_COMBINING = ("anyOf", "oneOf", "$ref")
_OPENING = ("additionalProperties", "patternProperties", "minProperties", *_COMBINING)


def plain_schema(given: Any, name: str) -> Schema:
    """A dict, its JSON text, or a pydantic model's class, as a dict of JSON values within the limits."""
    if hasattr(given, "model_json_schema"):
        given = given.model_json_schema()
    too_deep = OptionError(f"{name} is nested more than {MAX_NESTING} levels deep. Flatten it with $defs.")
    try:
        text = given if isinstance(given, str) else json.dumps(given, allow_nan=False, default=dict)
        if len(text) > MAX_CHARACTERS:
            raise ValueError(f"it has more than {MAX_CHARACTERS:,} characters")
        schema = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except (TypeError, ValueError) as error:
        raise OptionError(f"{name} is not a usable JSON schema: {error}.") from None
    if not isinstance(schema, dict):
        raise OptionError(f"{name} must be a JSON schema, such as {{'type': 'object'}}, not {text[:60]}.")
    level: list[Any] = [schema]
    for _ in range(MAX_NESTING):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise too_deep
    return schema


def without(schema: Schema, *keys: str) -> Schema:
    return {key: value for key, value in schema.items() if key not in keys}


def closed(schema: Schema) -> Schema:
    """An object that lists its properties gets no others: unless told so, a small model invents keys without end."""
    return schema if '"allOf"' in json.dumps(schema) else dict(_closed(schema))  # each part lists only its own


def _closed(node: Any) -> Any:
    if not isinstance(node, Mapping):
        return node
    result, properties, required = dict(node), node.get("properties"), node.get("required", [])
    for key in ("properties", "$defs", "definitions"):
        if isinstance(children := node.get(key), Mapping):
            result[key] = {name: _closed(child) for name, child in children.items()}
    for key in ("items", "prefixItems", "additionalProperties", *(() if properties else ("anyOf",))):
        if key in node:
            result[key] = list(map(_closed, node[key])) if isinstance(node[key], list) else _closed(node[key])
    lists_all = isinstance(properties, Mapping) and isinstance(required, list)
    if lists_all and properties and all(name in list(properties) for name in required) and not node.keys() & _OPENING:
        result["additionalProperties"] = False
    return result
