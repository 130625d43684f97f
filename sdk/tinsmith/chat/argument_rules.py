"""Translates the JSON schema of a tool's parameters into grammar rules for arguments in a template's own layout.

llguidance handles whatever is written as JSON. The rules here cover the rest: the list of arguments itself, strings
that have no escapes, and Gemma's dialect of JSON. They may allow fewer values than the schema does, but never others.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

from ..errors import BadRequestError
from ..protocol.schemas import ANY_TEXT_FORMATS, UUID_FORMATS, is_irregular
from ..protocol.wire import show
from .lark import ANY, Lark, quote
from .layout import Layout
from .probes import KEY, VALUE
from .schemas import MAX_BRANCHES, MAX_DEPTH, Schema, kinds_of, listed_values, named_types, resolve

COMPACT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
"""llguidance's options for JSON on one line, as templates write it."""

_KEYS = {"python": r"[\w$.-]+", "quoted": r'[^\s{}\[\],:<"]([^{}\[\],:<]*[^\s{}\[\],:<])?', "tagged": r"[^<>\n]+"}
"""The keys that can be read back."""
_ANY_KEY = "/[A-Za-z_][A-Za-z0-9_]*/"
_DAY = r"[1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_DAY}|[1-9][0-9](0[48]|[2468][048]|[13579][26])-02-29)"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_OCTET = r"(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HOST = r"([A-Za-z0-9]+(-[A-Za-z0-9]+)*\.)*[A-Za-z][A-Za-z0-9]*"
_URI_CHARACTER = r"([A-Za-z0-9._~!$&'()*+,;=:@\/?-]|%[0-9A-Fa-f]{2})"
_CLOCK_SPAN = r"T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    "email": r"[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)+",
    "duration": f"P([0-9]+D({_CLOCK_SPAN})?|{_CLOCK_SPAN})",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "uri": rf"[a-z][a-z0-9+]*:\/\/{_HOST}(:[0-9]{{1,4}})?([\/?]{_URI_CHARACTER}*)?(#{_URI_CHARACTER}*)?",
    **UUID_FORMATS,
    **dict.fromkeys(ANY_TEXT_FORMATS, "(?s:.*)"),
}
_IN_LARK = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]", "/": r"\/", "\n": r"\n"}
_NOTES = {"title", "description", "default", "examples", "$comment", "$defs", "definitions", "$schema", "discriminator"}
_UNENFORCED = {
    *("not", "if", "allOf", "oneOf", "propertyNames", "patternProperties", "minProperties", "maxProperties"),
    *("dependentRequired", "dependentSchemas", "dependencies", "unevaluatedProperties", "unevaluatedItems"),
    *("prefixItems", "uniqueItems", "contains"),
}
_TYPES = ("string", "number", "boolean", "null", "array", "object")

Member = Callable[[str, str | None, Any], str]
"""The rule for one member of an object, given the text before it, its key (None for any) and its schema."""


class ArgumentRules:
    def __init__(self, lark: Lark, layout: Layout, parameters: Schema, strict: bool) -> None:
        """Unless `strict`, a keyword that cannot be enforced is skipped instead of refused."""
        self._lark, self._layout, self._root, self._strict = lark, layout, parameters, strict
        self._references: dict[str, str] = {}

    def arguments(self) -> str:
        if self._layout.style == "json":
            return self._json({**self._sorted(self._root), "type": "object"})
        member = {"python": self._json_member, "tagged": self._tagged_member, "quoted": self._quoted_member}
        branches = self._branches({**self._root, "type": "object"})
        is_indirect = any(each.get("properties") != self._root.get("properties") for each in branches)
        if is_indirect and self._strict and self._layout.style == "tagged":
            raise self._refusal("a $ref or anyOf in place of properties")  # The reader would not know the types.
        return self._lark.rule(*(self._members(each, member[self._layout.style]) for each in branches))

    def _members(self, schema: Schema, member: Member) -> str:
        """An object's members, in the order of its properties."""
        lark, separator = self._lark, self._layout.separator
        required, others = set(schema.get("required", ())), schema.get("additionalProperties")
        properties = {
            key: each for key, each in self._sorted(schema).get("properties", {}).items() if each is not False
        }
        properties |= dict.fromkeys(sorted(required - properties.keys()), others)
        if not properties and "properties" not in schema and others is not False:
            return lark.optional(f"{member('', None, others)} ({member(separator, None, others)})*")
        # Built from the end: what may still come if nothing has been written yet, and if something has.
        first = later = ""
        for key, value in reversed(properties.items()):
            if not re.fullmatch(_KEYS[self._layout.style], key):
                raise BadRequestError(f"the chat template cannot write the key {show(key)}")
            skips = key not in required
            first = lark.rule(f"{member('', key, value)} {later}", *[first] * skips)
            later = lark.rule(f"{member(separator, key, value)} {later}", *[later] * skips)
        return first

    def _keyed(self, text: str, key: str | None) -> str:
        before, _, after = text.partition(KEY)
        if key is not None:
            return self._lark.text(before + key + after)
        return f"{self._lark.text(before)} {_ANY_KEY} {self._lark.text(after)}"

    def _json_member(self, start: str, key: str | None, schema: Any) -> str:
        before, _, after = self._layout.other_argument.partition(VALUE)
        schema = schema if isinstance(schema, Mapping) else {}
        value = self._lark.rule(self._json(schema), *self._words(schema))
        return f"{self._keyed(start + before, key)} {value} {self._lark.text(after)}"

    def _tagged_member(self, start: str, key: str | None, schema: Any) -> str:
        """Where a schema allows a string, any other value but null would be read back as one."""
        kinds, forms = kinds_of(schema, self._root), []
        if "string" not in kinds:
            return self._json_member(start, key, schema)
        before, _, after = self._layout.text_argument.partition(VALUE)
        branches = self._branches(schema)
        if strings := [self._string(each, after) for each in branches if each["type"] == "string"]:
            forms.append(f"{self._keyed(start + before, key)} {self._lark.rule(*strings)}")
        if any(each["type"] == "null" for each in branches) and "null" in kinds:
            forms.append(self._json_member(start, key, {"type": "null"}))
        if not isinstance(schema, Mapping) and not self._layout.other_argument.startswith(before):
            forms.append(self._json_member(start, key, schema))
        return self._lark.rule(*forms) if forms else self._json_member(start, key, schema)

    def _quoted_member(self, start: str, key: str | None, schema: Any) -> str:
        return f"{self._keyed(start + self._layout.other_argument.partition(VALUE)[0], key)} {self._quoted(schema)}"

    def _quoted(self, schema: Any) -> str:
        """A value in JSON with bare keys and a token for quotes. A rule has its name first, since it may recur."""
        schema = schema if isinstance(schema, Mapping) else {}
        self._lark.spend(len(key := json.dumps(schema)))
        if key not in self._references:
            name = self._references[key] = self._lark.new_name()
            self._lark.define(name, " | ".join(map(self._quoted_branch, self._branches(schema))))
        return self._references[key]

    def _quoted_branch(self, schema: Schema) -> str:
        mark = self._layout.text_argument.partition(VALUE)[2]
        match schema["type"]:
            case "string":
                return f"{self._lark.text(mark)} {self._string(schema, mark)}"
            case "object" | "array" if listed_values(schema) is not None:
                raise self._refusal("a const or enum of objects or arrays")
            case "object":
                return f'"{{" {self._members(schema, self._quoted_member)} "}}"'
            case "array":
                item, least, most = self._quoted(schema.get("items")), schema.get("minItems", 0), schema.get("maxItems")
                more = "" if most == 1 else f'("," {item}){{{max(int(least) - 1, 0)},{int(most) - 1 if most else ""}}}'
                return '"[" "]"' if most == 0 else f'"[" ({item} {more}){"" if least else "?"} "]"'
        return self._lark.rule(self._json(schema), *(self._words(schema) if schema["type"] == "null" else ()))

    def _string(self, schema: Schema, closer: str) -> str:
        """A string without quotes or escapes, and the text that closes it."""
        terms = []
        if (values := listed_values(schema)) is not None:
            terms.append(f"({' | '.join(quote(each) for each in values if isinstance(each, str))})")
        if "minLength" in schema or "maxLength" in schema:
            most = int(schema["maxLength"]) if "maxLength" in schema else ""
            terms.append(f"/(?s:.{{{int(schema.get('minLength', 0))},{most}}})/")
        if "pattern" in schema and (self._strict or not is_irregular(schema["pattern"])):
            terms.append(_search(schema["pattern"]))
        if (form := schema.get("format")) in _FORMATS:
            terms.append(f"/{_FORMATS[form]}/")
        elif form and self._strict:
            raise self._refusal(f"the format {show(form)}")
        return self._lark.until(" & ".join(terms) or ANY, closer)

    def _words(self, schema: Schema) -> list[str]:
        """Python's words for JSON's constants, where the template writes them and the schema plainly allows them."""
        choices = schema["anyOf"] if schema.keys() - _NOTES == {"anyOf"} else [schema]
        plain = [each for each in choices if isinstance(each, Mapping) and each.keys() - _NOTES == {"type"}]
        kinds = {kind for each in plain for kind in named_types(each)}
        words = self._layout.words.items()
        return [quote(own) for word, own in words if ("null" if word == "null" else "boolean") in kinds]

    def _json(self, schema: Schema) -> str:
        if self._layout.style != "json" and (references := re.findall(r'"\$ref": "(.*?)"', json.dumps(schema))):
            if stray := [each for each in references if not each.startswith(("#/$defs/", "#/definitions/"))]:
                raise self._refusal(f"the $ref {show(stray[0])}, which is outside $defs,")
            schema = {**schema, **{key: self._root[key] for key in ("$defs", "definitions") if key in self._root}}
        return self._lark.json(schema, lenient=not self._strict, **COMPACT)

    def _branches(self, schema: Any) -> list[Schema]:
        """The schema as alternatives that each have one type, and no references."""
        branches = list(islice(self._flatten(schema, MAX_DEPTH), MAX_BRANCHES + 1))
        if not 0 < len(branches) <= MAX_BRANCHES:
            raise self._refusal(f"a value with no alternative, or with over {MAX_BRANCHES},")
        return branches

    def _flatten(self, schema: Any, depth: int) -> Iterator[Schema]:
        schema = dict(schema) if isinstance(schema, Mapping) else {}
        self._lark.spend(10 * (10 + len(schema) + len(listed_values(schema) or ())))
        if not depth:
            raise self._refusal(f"over {MAX_DEPTH} levels of $ref and anyOf")
        if "$ref" in schema:
            if (target := resolve(reference := schema.pop("$ref"), self._root)) is None:
                raise BadRequestError(f"the $ref {show(reference)} leads nowhere")
            choices = [target]
        elif len(schema.get("allOf", ())) == 1:
            choices = schema.pop("allOf")
        elif "anyOf" in schema or ("oneOf" in schema and (not self._strict or "discriminator" in schema)):
            choices = schema.pop("anyOf" if "anyOf" in schema else "oneOf")
        else:
            yield from self._by_type(schema)
            return
        for choice in choices:
            clashes = [key for key in choice if key not in _NOTES and schema.get(key, choice[key]) != choice[key]]
            if clashes and self._strict:
                raise self._refusal(f"{clashes[0]} both inside and beside $ref, anyOf or allOf")
            yield from self._flatten(schema | choice, depth - 1)

    def _by_type(self, schema: dict[str, Any]) -> Iterator[Schema]:
        if self._strict and (unknown := [key for key in schema if key in _UNENFORCED and schema[key] is not False]):
            raise self._refusal(unknown[0])
        values = listed_values(schema)
        for kind in named_types(schema) or _TYPES:
            if values is None or any(_has_type(value, kind) for value in values):
                yield schema | {"type": kind}

    def _sorted(self, schema: Schema) -> Schema:
        if not self._layout.sorts_keys or "properties" not in schema:
            return schema
        return {**schema, "properties": dict(sorted(schema["properties"].items()))}

    def _refusal(self, what: str) -> BadRequestError:
        return BadRequestError(f"{what} cannot be enforced in the form in which the chat template writes arguments")


def _has_type(value: object, kind: str) -> bool:
    names = {str: ["string"], bool: ["boolean"], int: ["integer", "number"], float: ["number"], list: ["array"]}
    return kind in names.get(type(value), ["null" if value is None else "object"])


def _search(pattern: str) -> str:
    """A regex for the whole of a text in which `pattern` is found."""
    starts, ends = pattern.startswith("^"), bool(re.search(r"(?<!\\)(\\\\)*\$\Z", pattern))
    inner = re.sub(r"\\.|/|\n", lambda found: _IN_LARK.get(found[0], found[0]), pattern[starts : len(pattern) - ends])
    return f"/{'' if starts else '(?s:.*)'}(?:{inner}){'' if ends else '(?s:.*)'}/"
