"""An environment that answers tool calls from a log."""

import random
from collections.abc import Callable, Sequence
from typing import Any

from openenv.core.env_server import Observation, mcp_types
from pydantic import ConfigDict

from ...protocol.wire import show
from ..adapters import NATIVE, NO_CALL
from ..tasks import SPLITS, Split, split_of
from ..traces import LoggedCall, Recording
from .rubrics import Criterion, Rubric
from .tools import ToolWorld

SPARE_STEPS = 3


class Unlogged(Observation):
    warning: str = "The log has no result for that call."


class NativeCall(mcp_types.CallToolAction):
    model_config = ConfigDict(json_schema_extra={NATIVE: True})


class Replay(ToolWorld):
    """The task is to make the logged calls. Their order is free, except among calls that are the same."""

    def __init__(self, recording: Recording) -> None:
        rubric = Rubric(
            Criterion("calls_made", lambda *_: 1 - len(self._left) / len(self._task.calls)),
            Criterion("precision", lambda *_: (len(self._task.calls) - len(self._left)) / self.state.step_count, 0),
        )
        super().__init__(rubric)
        self._recording = recording
        if recording.has_chats:
            self.action_type = NativeCall  # type: ignore[misc]

    def list_splits(self) -> list[str]:
        return list(SPLITS)

    def num_tasks(self, split: Split) -> int:
        return len(self._recording.tasks[split])

    def tools(self) -> Sequence[Callable[..., Any]]:
        return ()

    def list_tools(self) -> list[mcp_types.Tool]:
        return [mcp_types.Tool(**tool) for tool in self._recording.tools]

    def reset(self, seed: int | None = None, episode_id: str | None = None, **options: Any) -> Observation:
        split, index = options.pop("split", split_of(seed or 0)), options.pop("index", None)
        tasks = self._recording.tasks[split] if split in SPLITS else []
        if not tasks or (index is not None and index not in range(len(tasks))):
            raise ValueError(f"there is no task {show(index)} in the split {show(split)}")
        self._task = random.Random(seed).choice(tasks) if index is None else tasks[index]
        opening = super().reset(seed, episode_id, **options)
        if self._task.messages:
            opening.metadata |= {"messages": self._task.messages, "tools": self._recording.tools_of(self._task)}
        return opening

    def begin(self, chance: random.Random, split: Split, difficulty: int) -> str:
        self._left: list[LoggedCall] = list(self._task.calls)
        self.kind, self.max_steps = self._left[0].name, len(self._left) + SPARE_STEPS
        return self._task.request

    def act(self, action: mcp_types.CallToolAction) -> Observation:
        if action.tool_name == NO_CALL:  # As for the agent, the turn is now the user's.
            return mcp_types.CallToolObservation(tool_name=NO_CALL, done=True)
        for call in [*self._left, *reversed(self._task.calls)]:
            if (call.name, call.arguments) == (action.tool_name, action.arguments):
                if call in self._left:
                    self._left.remove(call)
                return mcp_types.CallToolObservation(tool_name=call.name, result=call.result)
        return Unlogged()
