"""Rules for objects: the named properties in their order, each at most once, then any others."""

from collections.abc import Callable, Iterator

from kvrelay.prompt.grammar.schema.expansion import Narrow
from kvrelay.prompt.grammar.schema.nodes import Nodes
from kvrelay.prompt.grammar.schema.productions import COLON, COMMA, Productions, repeated
from kvrelay.prompt.grammar.schema.scalars import Scalars
from kvrelay.prompt.grammar.schema.shapes import Shape
from kvrelay.prompt.grammar.schema.strings import string_terminal

_KEY_GROUPS = 64  # the bits in a rule's parameter
_Counted = dict[int, str]  # for each number of properties, the rule that writes so many


class Objects:
    def __init__(
        self, grammar: Productions, narrow: Narrow, scalars: Scalars, value: Callable[[Nodes], str]
    ) -> None:
        self._grammar = grammar
        self._narrow = narrow
        self._scalars = scalars
        self._value = value

    def write(self, shape: Shape) -> str:
        least, most, required = shape.least, shape.most, shape.required
        if most is not None and max(least, len(required)) > most:
            return self._grammar.impossible("it needs more properties than its maxProperties")
        keys = [key for key in self._narrow.shapes(shape["names"]) if key.kind == "string"]
        listed = [name for key in keys for name in self._scalars.values(key) or ()]
        names = shape.named | dict.fromkeys(listed)
        members = [
            {1: self._member(shape, name, keys)} | ({} if name in required else {0: ""})
            for name in names
        ]
        others = list(self._others(shape, [key for key in keys if key.listed is None], names))
        result = self._grammar.rule()
        # Without a maximum, counting can stop at the minimum.
        counted = self._join(members, max(least, 1) if most is None else len(names))
        for count, named in counted.items():
            if count >= least and (most is None or count <= most):
                self._grammar.add(result, f'"{{" {named} "}}"')
            if others and (most is None or count < most):
                rest = self._some(others, least - count, most and most - count)
                self._grammar.add(result, f'"{{" {_joined(named, rest)} "}}"')
        return result

    def _member(self, shape: Shape, name: str, keys: list[Shape]) -> str:
        if any(self._scalars.allows(key, name) for key in keys):
            value = self._value(shape.member(name, self._narrow.probe))
        else:
            value = self._grammar.refused("propertyNames may not allow this name; change either")
        return self._grammar.rule(f"{self._scalars.one_of([name])} {COLON} {value}", place=name)

    def _join(self, members: list[_Counted], cap: int) -> _Counted:
        """By halves: a chain of thousands of rules would overflow llguidance's stack."""
        if len(members) <= 1:
            return members[0] if members else {0: ""}
        middle = len(members) // 2
        left, right = self._join(members[:middle], cap), self._join(members[middle:], cap)
        self._narrow.spend(len(left) * len(right))
        options: dict[int, list[str]] = {}
        for before, first in left.items():
            for after, second in right.items():
                options.setdefault(min(before + after, cap), []).append(_joined(first, second))
        return {n: self._grammar.rule(*texts) if n else "" for n, texts in options.items()}

    def _others(
        self, shape: Shape, keys: list[Shape], names: dict[str, None]
    ) -> Iterator[tuple[Shape, str]]:
        """The keys that match one pattern alone, or none, each with the rule for its value."""
        patterns = list(dict.fromkeys(it for rule in shape["members"] for it in rule.patterned))
        probe = self._narrow.probe
        may_overlap = len(patterns) > 1 and not probe.are_apart(patterns)
        for own in [*patterns, None]:
            found = (rule.patterned.get(own, rule.others) for rule in shape["members"])
            schemas = tuple(schema for schema in found if schema and schema.rules)
            if not self._narrow.shapes(schemas):
                continue
            taken = [name for name in names if own is None or probe.finds(own, name) is not False]
            rivals = [it for it in patterns if it != own] if own is None or may_overlap else []
            for key in (key for key in keys if not key["refusal"]):
                key = key.add("not pattern", *rivals)
                key = key if own is None else key.add("pattern", own)
                yield key.add("not values", taken) if taken else key, self._value(schemas)

    def _some(self, others: list[tuple[Shape, str]], least: int, most: int | None) -> str:
        member = self._grammar.rule(*(f"{self._key(key)} {COLON} {it}" for key, it in others))
        if least <= 1:
            return repeated(member, 1, most)
        first = self._distinct(others, least, strictly=most is not None)
        if most is None or most == least:
            return first
        return self._grammar.rule(first, _joined(first, repeated(member, 1, most - least)))

    def _key(self, key: Shape) -> str:
        if key.rules.keys() == {"not values"}:  # endless, so there is nothing to check
            return self._grammar.leaf(string_terminal(key) or "")
        return self._scalars.write(key)

    def _distinct(self, others: list[tuple[Shape, str]], count: int, strictly: bool) -> str:
        """A repeated key counts once, and a grammar cannot remember keys.

        It can remember which groups of keys it has seen, one bit each, and count those.
        """
        groups = max((self._groups(others, end) for end in ("first", "last")), key=len)
        if len(groups) < count:
            return self._grammar.refused("minProperties is too high for unnamed keys; name them")
        item = self._grammar.rule(has_parameter=True)
        more = f"{COMMA} {item}::_" + f" %if bit_count_lt(_, {count})" * strictly
        rest = self._grammar.rule(f'"" %if bit_count_ge(_, {count})', more, has_parameter=True)
        for bit, members in enumerate(groups):
            option = f"{self._grammar.rule(*members)} {rest}::set_bit({bit})"
            self._grammar.add(item, option + f" %if bit_clear({bit})" * strictly)
        return f"{item}::0x0"

    def _groups(self, others: list[tuple[Shape, str]], end: str) -> list[list[str]]:
        """Members by their key's first or last character. All beyond ASCII are in one group."""
        groups = []
        for group in range(_KEY_GROUPS):
            codes = "".join(rf"\x{code:02x}" for code in range(group, 128, _KEY_GROUPS))
            character = f"[{codes}]" if group else rf"[{codes}[^\x00-\x7f]]"
            test = f'/"{character}.+/' if end == "first" else f'/.+{character}"/'
            keys = [
                (f"{lark} & {test}", it) for key, it in others if (lark := string_terminal(key))
            ]
            members = [
                f"{self._grammar.leaf(lark)} {COLON} {value}"
                for lark, value in keys
                if not self._narrow.probe.fault(lark)
            ]
            groups += [members] if members else []
        return groups


def _joined(first: str, second: str) -> str:
    return f"{first} {COMMA} {second}" if first and second else first or second
