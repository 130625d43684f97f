"""What a policy is told before every task."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..data.files import DataError, read_text
from ..errors import BadRequestError
from ..protocol.wire import show
from .adapters import Adapter

FORMAT = 1


@dataclass(frozen=True)
class Briefing:
    system_prompt: str = ""
    tool_descriptions: Mapping[str, str] = field(default_factory=dict)
    """Replacements for the environment's descriptions, by the name of a tool or of a field of the action."""
    documents: Mapping[str, str] = field(default_factory=dict)
    """Reference texts for the system prompt, by name."""
    skill: str = ""

    @classmethod
    def read(cls, path: Path) -> "Briefing":
        """A skill in Markdown, or a `.json` file with all of a briefing."""
        text = read_text(path)
        if path.suffix.lower() != ".json":
            return cls(skill=text.strip())
        try:
            fields = json.loads(text)
            if (version := fields.pop("format")) == FORMAT:
                own = cls(**fields)
                texts = [own.system_prompt, own.skill, *own.tool_descriptions.values(), *own.documents.values()]
                if all(isinstance(each, str) for each in texts):
                    return own
                raise ValueError("not text")
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise DataError(f"{path} is damaged, or was not written by tinsmith optimize") from None
        raise DataError(f"{path} has format {show(version)}, and this release reads {FORMAT}")

    def as_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}

    def descriptions(self, adapter: Adapter) -> dict[str, str]:
        own = adapter.descriptions()
        if unknown := self.tool_descriptions.keys() - own.keys():
            raise BadRequestError(f"there is no tool {show(min(unknown))} to describe; there are {', '.join(own)}")
        return {**own, **self.tool_descriptions}

    def text(self, adapter: Adapter) -> str:
        instructions = adapter.instructions(self.descriptions(adapter))
        parts = [self.system_prompt, instructions, *self.documents.values(), self.skill]
        return "\n\n".join(part.strip() for part in parts if part.strip())
