"""Tools as agents really declare them."""

# A schema that cannot be enforced as it stands, and a value that it means to allow.
LOOSE = [
    ({"type": "string", "format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z.]+$"}, "a@b.org"),
    ({"type": "string", "pattern": r"\bword\b"}, "a word"),
    ({"type": "string", "pattern": "[unclosed"}, "x"),
    ({"type": "object", "properties": None, "required": None}, {}),
    ({"type": "ARRAY", "items": {"type": "STRING", "required": True}}, ["x"]),
    ({"type": ["float", "null"], "enum": None}, 1.5),
    ({"type": "integer, string"}, 1),
    ({"type": "Date"}, "today"),
    ({"$ref": "#/$defs/lost"}, True),
]
LOOSE_TOOLS = [
    {
        "name": f"f{index}",
        "parameters": {"type": "OBJECT", "properties": {"a": schema, "n": {"type": "int"}}, "required": ["a", "n"]},
    }
    for index, (schema, _) in enumerate(LOOSE)
]

PATCH = 'start: "*** Begin" LF line+ "*** End" LF?\nline: "+" /(.*)/ LF\n%import common.LF'
CUSTOM_TOOLS = [
    {"type": "custom", "name": "shell"},
    {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": PATCH}},
    {
        "type": "custom",
        "custom": {
            "name": "digits",
            "format": {"type": "grammar", "grammar": {"syntax": "regex", "definition": r"^\d+$"}},
        },
    },
]
CUSTOM_INPUTS = {"shell": 'echo "a\\b"\n', "patch": '*** Begin\n+x = "1"\n*** End', "digits": "42"}
