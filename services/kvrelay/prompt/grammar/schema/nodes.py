"""A schema with its draft's spelling taken away: rules, all of which a value must meet."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

KINDS = ("null", "boolean", "number", "string", "array", "object")


class Rule(NamedTuple):
    """A rule with a `kind` says nothing about values of other kinds."""

    name: str
    value: Any
    kind: str | None = None


class Node:
    """Rules are read on first use, so a node may refer to itself, and one never used is free."""

    def __init__(self, read: Callable[[], Iterable[Rule]]) -> None:
        self._read = read

    @cached_property
    def rules(self) -> tuple[Rule, ...]:
        return tuple(self._read())


Nodes = tuple[Node, ...]  # a value must meet every one


@dataclass(frozen=True)
class Members:
    """`properties`, `patternProperties` and `additionalProperties`, which go together."""

    named: dict[str, Node]
    patterned: dict[str, Node]
    others: Node | None = None


@dataclass(frozen=True)
class Items:
    first: Nodes
    others: Node | None = None


class Bound(NamedTuple):
    value: int | float
    exclusive: bool


def node(*rules: Rule) -> Node:
    return Node(lambda: rules)


def only(*kinds: str) -> Rule:
    """With no kinds, the rule that nothing meets."""
    return Rule("kinds", kinds)


def required(name: str) -> Rule:
    return Rule("required", (name,), "object")


def member(name: str, *rules: Rule) -> Rule:
    return Rule("members", Members({name: node(*rules)}, {}), "object")


def opposite(keyword: str, schema: Node) -> Rule:
    """`keyword` is the one to blame if this cannot be enforced."""
    return Rule("not", (keyword, schema))


def kind_of(value: Any) -> str:
    kinds = {bool: "boolean", int: "number", float: "number", str: "string", list: "array"}
    return "null" if value is None else kinds.get(type(value), "object")
