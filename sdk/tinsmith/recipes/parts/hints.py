"""What a teacher is told and its student is not: a hint, documents, or a skill."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ...chat import Message, Tool
from ...data import Example
from ...data.files import read_text
from ...data.index import require_of_each
from ...data.tables import normalise
from ...envs import Briefing
from .public import digest
from .settings import Settings, option


@dataclass(frozen=True, kw_only=True)
class HintSettings(Settings):
    skill: Path | None = option(None, "Markdown for its system prompt, or optimize's best_briefing.json.", free=True)
    document: tuple[Path, ...] = option((), "A text file for its system prompt.", free=True)
    hint: str = option("", "Text for the end of its system prompt.")
    hint_column: str | None = option(None, "A column whose text follows --hint, such as each row's answer.")


class Hints:
    def __init__(self, settings: HintSettings) -> None:
        self._settings, self._briefing = settings, Briefing.read(settings.skill) if settings.skill else Briefing()
        self._documents = [read_text(path) for path in settings.document]

    def __bool__(self) -> bool:
        settings = self._settings
        return bool(settings.skill or settings.document or settings.hint or settings.hint_column)

    def digests(self) -> dict[str, str]:
        """A resume needs the same contents, wherever the files now are."""
        return {
            "skill": self._briefing.digest(),
            "document": digest(ascii(self._documents), 64),
        }

    def require_column(self, examples: Sequence[Example]) -> None:
        if name := self._settings.hint_column:
            require_of_each(examples, lambda example: _lacks(example, name))

    def told(self, example: Example) -> Example:
        """The example with the hints in its system prompt, in the order in which `optimize` measured a briefing."""
        if not self:
            return example
        if not example.prompt:
            raise example.record.error("prompt", "is missing, so there is no place for a hint")
        briefing, (first, *rest) = self._briefing, example.prompt
        system: Message = first if first["role"] == "system" else {"role": "system", "content": ""}
        opening = next((message["content"] for message in example.prompt if message["role"] == "user"), "")
        parts = [
            briefing.system_prompt,
            system["content"].removeprefix(briefing.system_prompt),
            *self._descriptions_beside(example),
            *briefing.documents.values(),
            *self._documents,
            briefing.skill,
            briefing.fetch(opening),
            self._settings.hint,
            self._cell(example),
        ]
        told = system | {"content": "\n\n".join(part.strip() for part in parts if part.strip())}
        prompt = [told, *(rest if system is first else example.prompt)]
        start = example.trains_from and example.trains_from + len(prompt) - len(example.prompt)
        return replace(example, prompt=prompt, tools=list(map(self._described, example.tools)), trains_from=start)

    def _cell(self, example: Example) -> str:
        value = example.columns[normalise(name)] if (name := self._settings.hint_column) else ""
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)

    def _described(self, tool: Tool) -> Tool:
        function = tool["function"]
        new = self._briefing.tool_descriptions.get(function["name"])
        return tool if new is None else {**tool, "function": {**function, "description": new}}

    def _descriptions_beside(self, example: Example) -> list[str]:
        """Those of tools that the row does not list, as when its system prompt describes them."""
        listed = {tool["function"]["name"] for tool in example.tools}
        return [f"{name}: {text}" for name, text in self._briefing.tool_descriptions.items() if name not in listed]


def _lacks(example: Example, name: str) -> str | None:
    if normalise(name) in example.columns:
        return None
    return f"{example.record.where}: the hint {name} is missing or empty; the row has {', '.join(example.columns)}"
