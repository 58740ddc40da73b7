"""Varied schemas of tools' arguments."""

from tests.support.schemas import CLOSED, NUMBER, TEXT, WHOLE, record

SHORT = {"type": "string", "maxLength": 8}
# No grammar here can look ahead.
PATH = TEXT | {"pattern": r"^(?!\.)[a-z0-9_\-.\/]{1,80}$"}
_FORMATS = ("date", "time", "date-time", "duration", "email", "ipv4", "ipv6", "uuid", "uri")
_TREE = {"$ref": "#/$defs/tree"}

SCHEMAS = {
    "nothing": {"type": "object", "properties": {}},
    "get": record("city", city=SHORT, unit={"enum": ["C", "F"]}),
    "get_more": record("a", "b", a=WHOLE | {"minimum": 3, "maximum": 17}, b=NUMBER),
    "write": record("text", text=TEXT),
    "flags": record(on={"type": "boolean"}, off={"type": "null"}, n={"const": 7}),
    "maybe": record("v", v={"anyOf": [SHORT, {"type": "null"}, WHOLE | {"minimum": 0}]}),
    "lookalikes": record("v", "w", v={"enum": ["5", "true", "null"]}, w={"enum": ["a", 5, True]}),
    "either": record("v", v={"type": ["string", "array"], "items": WHOLE, "maxLength": 4}),
    "lists": record("ids", ids={"type": "array", "items": SHORT, "minItems": 1, "maxItems": 3}),
    "nested": record(
        "at", at=record("x", x=WHOLE, tags=record(**{"a b": SHORT, "c:d": WHOLE})) | CLOSED
    ),
    "coded": record("code", code=TEXT | {"pattern": r"^[A-Z]{2}-\d{3}$"}),
    "counts": {"type": "object", "additionalProperties": WHOLE, "maxProperties": 2},
    "tree": record("root", root=_TREE) | {"$defs": {"tree": record(left=_TREE, leaf=WHOLE)}},
    "shapes": {
        "oneOf": [
            record("kind", "r", kind={"const": "circle"}, r=NUMBER),
            record("kind", "r", kind={"const": "label"}, r=SHORT),
        ]
    },
    "météo.v2": record("où", **{"où": {"enum": ['a"b', "c\\d\n", "日本"]}}),
    **{name: record("v", v=TEXT | {"format": name}) for name in _FORMATS},
}
