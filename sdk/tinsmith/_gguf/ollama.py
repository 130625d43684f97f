"""A Modelfile for Ollama, which does not run a GGUF file's Jinja template and wants one in Go's language.

Probe chats show the *joints* of the Jinja template: the text that it writes between two parts of a chat, such as a
user's message and a reply. The Go template writes the same joints.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import product

from ..chat import Message, Renderer, probes
from ..errors import BadRequestError

Case = tuple[bool, bool, bool]
"""The values of `_CONDITIONS`."""
_CONDITIONS = ("$.Tools", "$.System", "$now")

_CHATS = ["u", "uauau", "auau", "uu"]
_TOOL_CHATS = ["uct", "uctctauctct", "uctuctau", "ucctt", "uccttau", "uact", "uactau"]
"""Each letter is a part: a user's message, the assistant's content, a call or a tool's result."""
_KINDS = {"u": "user", "a": "assistant", "c": "call", "t": "tool"}
_SYSTEM, _TOOL = probes.SYSTEM["content"], "TinsmithTool"
_CALL = f"{probes.NAME}(?P<before_arguments>.*?){probes.loosely(json.dumps({probes.KEY: probes.VALUE}))}"
_PART = re.compile(f"(?P<u>{probes.QUESTION})|(?P<a>{probes.ANSWER})|(?P<t>{probes.RESULT})|(?P<c>{_CALL})", re.S)
_SPACED_JSON = r"""{{- define "json" }}{{ $text := json . }}{{ $from := 0 }}{{ $state := "outside" }}
  {{- range $at := len $text }}{{ $byte := index $text $at }}
    {{- if eq $state "separator" }}{{ slice $text $from $at }} {{ $from = $at }}{{ $state = "outside" }}{{ end }}
    {{- if eq $state "escape" }}{{ $state = "string" }}
    {{- else if eq $state "string" }}
      {{- if eq $byte 92 }}{{ $state = "escape" }}{{ else if eq $byte 34 }}{{ $state = "outside" }}{{ end }}
    {{- else if eq $byte 34 }}{{ $state = "string" }}
    {{- else if eq $byte ',' ':' }}{{ $state = "separator" }}{{ end }}
  {{- end }}{{ slice $text $from }}
{{- end }}"""
"""Jinja's JSON has a space after each comma and colon, and Go's has none."""


class _IrregularError(Exception):
    """The template writes more than joints, or a joint depends on more than its case."""


def modelfile(file_name: str, renderer: Renderer, lead: str, adds_bos: bool) -> str | None:
    """None if even a chat without tools cannot be written. `lead` and `adds_bos` are as in `Tokens`."""
    for with_tools in (True, False):
        try:
            template = _Joints(renderer, lead, adds_bos, with_tools).go_template()
        except _IrregularError:
            continue
        # Ollama penalizes repeats by default, which spoils replies that copy from their prompt.
        return f'FROM "./{file_name}"\nPARAMETER repeat_penalty 1\nTEMPLATE """{template}"""\n'
    return None


class _Joints:
    def __init__(self, renderer: Renderer, lead: str, adds_bos: bool, with_tools: bool) -> None:
        self._renderer, self._lead, self._bos = renderer, lead, renderer.vocabulary.bos * adds_bos
        self._texts: dict[str, dict[str, dict[Case, str]]] = defaultdict(lambda: defaultdict(dict))
        """By the kind of the part that follows, and then by that of the part before."""
        self._before_arguments, self._listed = "", "."
        for tools, system in product({False, with_tools}, (False, True)):
            learned = [parts for parts in _CHATS + _TOOL_CHATS * tools if self._learn(parts, tools, system)]
            if system and ("uct" if tools else "u") not in learned:
                raise _IrregularError

    def go_template(self) -> str:
        lines = [
            '{{- $before := "start" }}{{ $asked := 0 }}',
            '{{- range $at, $_ := .Messages }}{{ if eq .Role "user" }}{{ $asked = $at }}{{ end }}{{ end }}',
            "{{- range $at, $_ := .Messages }}{{ $now := ge $at $asked }}",
            *self._part("user", 'if eq .Role "user"'),
            *self._part("assistant", 'if and (eq .Role "assistant") (or .Content (not .ToolCalls))'),
        ]
        if calls := self._texts["call"]:
            name = "{{ .Function.Name }}" + _literal(self._before_arguments)
            lines += self._part("call", "range .ToolCalls", name + '{{ template "json" .Function.Arguments }}')
            lines += self._part("tool", 'if eq .Role "tool"')
            # Ollama finds calls in a reply by the first text under such a condition.
            opening = calls["user"][True, True, True].removeprefix(self._renderer.markup.header)
            tag = opening.rpartition(self._renderer.markup.end_think.strip())[2].partition("{")[0].strip()
            lines = [_SPACED_JSON, "{{- if false }}{{ if .ToolCalls }}" + tag + "{{ end }}{{ end }}", *lines]
        self._texts["end"]["assistant"] = {(False, False, True): ""}  # A prefill goes on.
        return "\n".join([*lines, "{{- end }}", *self._joint("end")])

    def _part(self, kind: str, condition: str, content: str = "{{ .Content }}") -> list[str]:
        ending = f'{{{{- $before = "{kind}" }}}}{content}{{{{ end }}}}'
        return ["  {{- " + condition + " }}", *(f"    {line}" for line in self._joint(kind)), f"  {ending}"]

    def _joint(self, kind: str) -> Iterator[str]:
        for at, (before, texts) in enumerate(self._texts[kind].items()):
            yield f'{{{{- {"else " * bool(at)}if eq $before "{before}" }}}}{self._by_case(texts)}'
        yield '{{- else }}{{ "\\n" }}{{ end }}'  # The Jinja template refuses this order of parts.

    def _by_case(self, texts: Mapping[Case, str], at: int = 0) -> str:
        if len(set(texts.values())) == 1:
            return self._filled(next(iter(texts.values())))
        sides = [{case: text for case, text in texts.items() if case[at] == side} for side in (True, False)]
        yes, *no = dict.fromkeys(self._by_case(side, at + 1) for side in sides if side)
        return "{{ if " + _CONDITIONS[at] + " }}" + yes + "{{ else }}" + no[0] + "{{ end }}" if no else yes

    def _filled(self, joint: str) -> str:
        if _TOOL not in joint:
            return "{{ $.System }}".join(map(_literal, joint.split(_SYSTEM)))
        before, between, after = map(self._filled, joint.split(_TOOL))
        tool = "{{ if $at }}" + between + '{{ end }}{{ template "json" ' + self._listed + " }}"
        return before + "{{ range $at, $_ := $.Tools }}" + tool + "{{ end }}" + after

    def _learn(self, parts: str, tools: bool, system: bool) -> bool:
        """Returns False if the template refuses such a chat, or leaves out some of it."""
        try:
            text = self._renderer.prompt_text([probes.SYSTEM] * system + [*_messages(parts)], probes.TOOLS * 2 * tools)
        except BadRequestError:
            return False
        text = self._lead + text.removeprefix(self._bos)
        for listed, tool in (".", probes.TOOLS[0]), (".Function", probes.TOOLS[0]["function"]):
            text, count = re.subn(probes.loosely(json.dumps(tool)), _TOOL, text)
            self._listed = listed if count else self._listed
        found = list(_PART.finditer(text))
        if "".join(str(part.lastgroup) for part in found) != parts or text.count(_TOOL) != 2 * tools:
            return False
        kinds = ["start", *(_KINDS[letter] for letter in parts), "end"]
        edges = [0, *(edge for part in found for edge in part.span()), len(text)]
        for at, (start, end) in enumerate(zip(edges[::2], edges[1::2], strict=True)):
            joint, case = text[start:end], (tools, system, at >= parts.rindex("u"))
            if self._texts[kinds[at + 1]][kinds[at]].setdefault(case, joint) != joint or probes.NAME in joint:
                raise _IrregularError
        self._before_arguments = next((part["before_arguments"] for part in found if part["c"]), self._before_arguments)
        return True


def _messages(parts: str) -> Iterator[Message]:
    for message in re.findall("a?c+|.", parts):
        content = {"u": probes.QUESTION, "a": probes.ANSWER, "t": probes.RESULT}.get(message[0], "")
        if calls := message.count("c"):
            yield probes.calling(*[{probes.KEY: probes.VALUE}] * calls, content=content)
        else:
            yield probes.turn(_KINDS[message], content)


def _literal(text: str) -> str:
    """A Modelfile drops characters that do not print, and three quotes would end its template."""
    escapes = {"\n": r"\n", "\\": r"\\", '"': r"\x22"}
    escaped = (escapes.get(each, each if each.isprintable() else rf"\U{ord(each):08x}") for each in text)
    return '{{ "' + "".join(escaped) + '" }}' if text else ""
