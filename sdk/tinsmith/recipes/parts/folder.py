"""A recipe's output folder: `metrics.jsonl`, and `state.json`, which says where to resume."""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, ClassVar, Protocol

from filelock import FileLock, Timeout

from ...errors import BadRequestError, ConflictError, TinsmithError
from ...systems.files import put_in_place

FORMAT = 1
LOCK = ".lock"  # A file of its own, since on Windows a lock keeps readers out too.
after_save: list[Callable[["Folder"], None]] = []
"""Called before a save returns, and so before older checkpoints are deleted. A job's process stores its folder here."""


class Resumable(Protocol):
    """A dataclass of settings."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    @property
    def out(self) -> Path: ...

    @property
    def steps(self) -> int | None: ...


class Folder:
    def __init__(
        self, config: Resumable, method: str, digests: Mapping[str, str], log: str | Path = "metrics.jsonl"
    ) -> None:
        """Locks the folder until `close`. Refuses a folder that is in use, or that holds a run with other settings.

        `log` is a name in the folder, or an absolute path.
        """
        self.path, self._state, self._log = config.out, config.out / "state.json", log
        fixed = {each.name: getattr(config, each.name) for each in fields(config) if not each.metadata["free"]}
        settings = {"method": method, **{f"{name}'s SHA-256": digest for name, digest in digests.items()}, **fixed}
        self._settings: dict[str, Any] = json.loads(json.dumps(settings, default=_name))
        self._steps = config.steps
        with ExitStack() as held:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                # Another thread than this one may close the folder.
                held.enter_context(FileLock(self.path / LOCK, blocking=False, thread_local=False))
                self._metrics = held.enter_context((self.path / log).open("a+b"))
            except Timeout:
                raise ConflictError(f"another recipe is writing to {self.path}") from None
            except OSError as error:
                raise TinsmithError(f"cannot write to {self.path}: {error.strerror}") from None
            self.saved = self._take()
            self._held = held.pop_all()

    def _take(self) -> dict[str, Any]:
        if not self._state.exists():
            if self._metrics.seek(0, os.SEEK_END):
                raise BadRequestError(f"{self.path} has a {self._log} and no state.json; give another --out")
            return {}
        try:
            saved: dict[str, Any] = json.loads(self._state.read_bytes())
            version, settings, size = saved["format"], saved["settings"], saved["metrics_bytes"]
        except (ValueError, LookupError, TypeError):
            raise BadRequestError(f"{self._state} is damaged, or is not a recipe's; give another --out") from None
        if version > FORMAT:
            raise BadRequestError(f"{self._state} has format {version}, and this release reads up to {FORMAT}")
        for name, value in self._settings.items():
            if saved["step"] and _decisive(settings.get(name, value)) != _decisive(value):
                raise BadRequestError(
                    f"{self.path} holds a run whose {name} is {settings[name]}, and now it is {value}; "
                    "resume with the same settings, or give another --out"
                )
        # The steps after the checkpoint will be taken again.
        self._metrics.truncate(min(size, self._metrics.seek(0, os.SEEK_END)))
        return saved if saved["step"] else {}

    def lines(self) -> list[dict[str, float]]:
        self._metrics.seek(0)
        return [json.loads(line) for line in self._metrics]

    def append(self, line: Mapping[str, Any]) -> None:
        self._metrics.write(json.dumps(line, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
        self._metrics.flush()

    def save(self, step: int, **state: Any) -> None:
        os.fsync(self._metrics.fileno())
        size = self._metrics.seek(0, os.SEEK_END)
        self.saved = {
            "format": FORMAT,
            "step": step,
            "steps": self._steps,
            **state,
            "settings": self._settings,
            "metrics_bytes": size,
        }
        with (draft := self._state.with_suffix(".partial")).open("w", encoding="utf-8", newline="\n") as file:
            json.dump(self.saved, file)
            file.flush()
            os.fsync(file.fileno())
        put_in_place(draft, self._state)
        for hook in after_save:
            hook(self)

    def close(self) -> None:
        self._held.close()


def saved_in(folder: Path) -> dict[str, Any]:
    """The contents of `state.json`, or empty if no step was saved. Reporting a damaged file is left to `Folder`."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        if (saved := json.loads((folder / "state.json").read_bytes()))["step"]:
            return dict(saved)
    return {}


def _decisive(setting: object) -> object:
    """The raters' file may have moved, as it has when a job's folder is resumed on the user's machine."""
    return "raters:" if isinstance(setting, str) and setting.startswith("raters:") else setting


def _name(value: Any) -> str:
    """A stable name for a path or a function. A function's repr has an address, which differs from run to run."""
    return str(value) if isinstance(value, Path) else getattr(value, "__qualname__", type(value).__qualname__)
