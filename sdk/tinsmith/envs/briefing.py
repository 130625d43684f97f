"""What a policy is told before every task."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..data.files import DataError, read_text
from ..errors import BadRequestError
from ..protocol.wire import show
from ..retrieval import Nearest
from .adapters import Adapter
from .tasks import Task

FORMAT = 2
_FETCHED = {"passages", "memories"}


@dataclass(frozen=True)
class Briefing:
    system_prompt: str = ""
    tool_descriptions: Mapping[str, str] = field(default_factory=dict)
    """Replacements for the environment's descriptions, by the name of a tool or of a field of the action."""
    documents: Mapping[str, str] = field(default_factory=dict)
    """Reference texts for the system prompt, by name."""
    skill: str = ""
    passages: Nearest | None = None
    """Pieces of the user's documents, of which each task gets the nearest."""
    memories: Nearest | None = None
    """Successful training episodes, likewise."""

    @classmethod
    def read(cls, path: Path | str) -> "Briefing":
        """A skill in Markdown, or a `.json` file with all of a briefing. Its indexes are in the same folder."""
        text = read_text(path := Path(path))
        if path.suffix.lower() != ".json":
            return cls(skill=text.strip())
        try:
            fields = json.loads(text)
            if (version := fields.pop("format")) in (1, FORMAT):
                folder = path.resolve().parent
                own = cls(**fields | {name: Nearest.from_json(fields[name], folder) for name in _FETCHED & {*fields}})
                texts = [own.system_prompt, own.skill, *own.tool_descriptions.values(), *own.documents.values()]
                if all(isinstance(each, str) for each in texts):
                    return own
                raise ValueError("not text")
        except BadRequestError:
            raise  # It names what is wrong with an index or its model.
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise DataError(f"{path} is damaged, or was not written by tinsmith optimize") from None
        raise DataError(f"{path} has format {show(version)}, and this release reads up to {FORMAT}")

    def as_json(self) -> dict[str, Any]:
        """A briefing that fetches nothing needs only format 1."""
        texts = {name: value for name, value in vars(self).items() if name not in _FETCHED}
        fetched = {name: value.as_json() for name, value in vars(self).items() if isinstance(value, Nearest)}
        return {"format": FORMAT if fetched else 1, **texts, **fetched}

    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.as_json()).encode()).hexdigest()

    def fetch(self, message: str, task: Task | None = None) -> str:
        """The memories and passages nearest to a task's first message, as text for the end of the system prompt."""
        parts = []
        for heading, nearest in (("Similar tasks, solved:", self.memories), ("Reference:", self.passages)):
            if found := nearest and nearest.fetch(message, task):
                parts += [heading, *reversed(found)]  # The nearest stands closest to the message.
        return "\n\n".join(parts)

    def descriptions(self, adapter: Adapter) -> dict[str, str]:
        own = adapter.descriptions()
        if unknown := self.tool_descriptions.keys() - own.keys():
            raise BadRequestError(f"there is no tool {show(min(unknown))} to describe; there are {', '.join(own)}")
        return {**own, **self.tool_descriptions}

    def text(self, adapter: Adapter, fetched: str = "") -> str:
        instructions = adapter.instructions(self.descriptions(adapter))
        parts = [self.system_prompt, instructions, *self.documents.values(), self.skill, fetched]
        return "\n\n".join(part.strip() for part in parts if part.strip())
