"""The folder of `tinsmith optimize`. It records each finished piece of work, so that a killed search repeats none."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar, cast

from ...envs import Trajectory, read_trajectories
from ...errors import BadRequestError
from ...systems.files import put_in_place
from ..parts.folder import LOCK, Folder, Resumable

T = TypeVar("T")
HISTORY = "history.jsonl"


class Journal:
    def __init__(self, config: Resumable, digests: Mapping[str, str]) -> None:
        """Locks the folder until `close`."""
        self.path, names = config.out, set[str]()
        with suppress(OSError):  # `Folder` makes it, or says why it cannot.
            names = {path.name for path in self.path.iterdir()}
        if names - {HISTORY, LOCK, "state.partial"} and not names >= {HISTORY, "state.json"}:
            raise BadRequestError(f"{self.path} is not empty, and holds no search to resume; give another --out")
        self._folder = Folder(config, "optimize", digests, HISTORY)
        self._done: dict[str, Any] = self._folder.saved.get("done", {})
        self._retraced = len(self._folder.lines())

    def once(self, name: str, work: Callable[[], T]) -> T:
        """The result of `work`, which must be JSON, and which is done only if no result has this name."""
        if name not in self._done:
            self._done[name] = json.loads(json.dumps(work()))
            self._folder.save(len(self._done), done=self._done)
        return cast(T, self._done[name])

    def play_once(self, name: str, play: Callable[[], Sequence[Trajectory]]) -> list[Trajectory]:
        def keep() -> None:
            rows = [json.dumps(episode.as_row()) + "\n" for episode in play()]
            self.write(f"trajectories/{name}.jsonl", "".join(rows))

        self.once(name, keep)
        return self.episodes(name)

    def episodes(self, name: str) -> list[Trajectory]:
        return read_trajectories(self.path / "trajectories" / f"{name}.jsonl")

    def log(self, line: Mapping[str, Any]) -> bool:
        """Add the history's next line, unless it is there from before the search resumed. Returns whether it is new."""
        if self._retraced:
            self._retraced -= 1
            return False
        self._folder.append(line)
        return True

    def write(self, name: str, content: str | Mapping[str, Any]) -> None:
        draft = self.path / f"{name}.partial"
        draft.parent.mkdir(exist_ok=True)
        text = content if isinstance(content, str) else json.dumps(content, indent=2) + "\n"
        draft.write_text(text, encoding="utf-8", errors="replace", newline="\n")
        put_in_place(draft, self.path / name)

    def close(self) -> None:
        self._folder.close()
