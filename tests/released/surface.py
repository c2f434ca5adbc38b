"""What a user can name, as lines of text: in Python, on the command line, and over HTTP."""

import dataclasses
import inspect
import os
import re

from helpers import FIXTURE, run_cli
from starlette.testclient import TestClient

import gemmule

SPECIAL_METHODS = {f"__{name}__" for name in "enter exit iter next aiter anext bool len array".split()}  # noqa: SIM905


def python_surface():
    for name in gemmule.__all__:
        value = getattr(gemmule, name)
        yield name
        yield from _members(name, value) if inspect.isclass(value) else _parameters(name, value)


def _members(name, cls):
    for base in cls.__mro__[1:-1]:
        if base.__module__ == "builtins" or base.__name__ in gemmule.__all__:
            yield f"{name} is a {base.__name__}"
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    yield from (f"{name} has the field {field}" for field in fields if not field.startswith("_"))
    for member, value in inspect.getmembers(cls, lambda each: inspect.isfunction(each) or isinstance(each, property)):
        if member in SPECIAL_METHODS or not member.startswith("_"):
            yield f"{name}.{member}"
        if inspect.isfunction(value) and not member.startswith("_"):
            yield from _parameters(f"{name}.{member}", value)


def _parameters(name, function):
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind is each.VAR_KEYWORD:
            yield f"{name} takes more keywords"
        elif each.kind is each.VAR_POSITIONAL:
            yield f"{name} takes more arguments"
        elif each.name != "self":
            if each.kind is not each.KEYWORD_ONLY:
                yield f"{name} takes {each.name} as argument {position}"
            if each.kind is not each.POSITIONAL_ONLY:
                default = "" if each.default is each.empty else f"={each.default!r}"
                yield f"{name} takes the keyword {each.name}{default}"


def cli_surface():
    commands = re.findall(r"^  ([a-z]+) ", _help().partition("\nCommands:")[2], re.MULTILINE)
    for command in [[], *([name] for name in commands)]:
        for spellings in re.findall(r"^  (-[\w-]+(?:(?:, | / )-[\w-]+)*)", _help(*command), re.MULTILINE):
            yield from (" ".join(["gemmule", *command, flag]) for flag in re.split(", | / ", spellings))


def _help(*command):
    return run_cli(*command, "--help", env=os.environ | {"TYPER_USE_RICH": "0"}).stdout


def http_surface():
    with TestClient(gemmule.asgi_app(str(FIXTURE)), base_url="http://localhost") as client:
        api = client.get("/openapi.json").json()
    for path, methods in api["paths"].items():
        for method, operation in methods.items():
            yield (route := f"{method.upper()} {path}")
            body = operation.get("requestBody", {}).get("content", {}).get("application/json", {})
            yield from (f"{route} {field}" for field in _fields(api, body.get("schema", {}), depth=2))


def _fields(api, schema, depth):
    if "$ref" in schema:
        schema = api["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
    for part in [*schema.get("anyOf", []), *schema.get("oneOf", []), *filter(None, [schema.get("items")])]:
        yield from _fields(api, part, depth)
    for name, inner in schema.get("properties", {}).items() if depth else ():
        yield name
        yield from (f"{name}.{field}" for field in _fields(api, inner, depth - 1))


SURFACES = {"python": python_surface, "cli": cli_surface, "http": http_surface}
