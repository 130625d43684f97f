"""Makes a new file from the rows of another, many at a time. The same command resumes after a kill."""

import logging
import shutil
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ...chat import Message
from ...data import Data, DataError, Example, Examples
from ...data.progress import Progress
from ...errors import BadRequestError
from ...systems.files import put_in_place
from .chat import ChatSettings
from .config import FileSettings
from .folder import Folder, saved_in
from .settings import option

Verdict = dict[str, Any] | str
"""A row to write, or why there is none."""
GREETING: list[Message] = [{"role": "user", "content": "Hi"}]
SAVE_SECONDS = 0.5
AHEAD = 8
"""Rows are written in order. This many times `concurrency` may be begun while one is slow."""


@dataclass(frozen=True, kw_only=True)
class RowByRowConfig(FileSettings, ChatSettings):
    data: Data = option(about="Prompts.", free=True)
    out: Path = option(about="A new JSONL file. If the command is cut short, the same command resumes.", free=True)
    max_tokens: int = option(256, "Of each text that a model writes.", low=1)
    temperature: float = option(0.7, "Of each text that a model writes.")
    seed: int = option(0, "Fixes all that is drawn.")
    concurrency: int = option(16, "Rows in work at a time.", low=1, high=1024, free=True)

    @property
    def steps(self) -> None:
        """For `Folder`, whose step is here the count of finished rows."""


def write_each(
    config: RowByRowConfig,
    command: str,
    examples: Examples,
    digests: Mapping[str, str],
    work: Callable[[int, Example], Verdict],
    greet: Callable[[], object],
) -> dict[str, int]:
    """Gives the number of rows written, and of those left out for each reason.

    `work` gets each row and its index. `greet` asks the same models for a reply to `GREETING`.
    """
    out = config.out.absolute()
    draft, progress = out.with_name(f"{out.name}.partial"), out.with_name(f"{out.name}.progress")
    if out.exists():
        raise DataError(f"{config.out} exists; give a new file")
    if (saved := saved_in(progress)) and (draft.stat().st_size if draft.exists() else 0) < saved["metrics_bytes"]:
        raise DataError(f"{draft} has lost rows since they were written; delete it and {progress} to begin again")
    digests = {"data": b"".join(part.digest for part in examples.records.parts).hex(), **digests}
    with closing(Folder(replace(config, out=progress), command, config.template_digests() | digests, draft)) as folder:
        counts = _continue(folder, examples, partial(_attempt, work, greet), config.concurrency)
    put_in_place(draft, out)
    shutil.rmtree(progress)
    return counts


def _continue(
    folder: Folder, examples: Examples, work: Callable[[int, Example], Verdict], concurrency: int
) -> dict[str, int]:
    counts = Counter[str](folder.saved.get("counts", {"written": 0}))
    # Rows that finished before their turn are saved too, since an endpoint's replies cost money.
    early: dict[int, Verdict] = {int(index): verdict for index, verdict in folder.saved.get("early", {}).items()}
    threads, begun, following = ThreadPoolExecutor(concurrency), dict[int, Future[Verdict]](), counts.total()

    def save() -> None:
        folder.save(counts.total() + len(early), counts=counts, early=early)

    save()
    try:
        with Progress(f"asking about {examples.name}") as progress:
            while (done := counts.total()) < len(examples):
                last = min(done + AHEAD * concurrency, len(examples))
                for index in sorted(set(range(following, last)) - early.keys()):
                    begun[index] = threads.submit(work, index, examples[index])
                following = last
                ended, _ = wait(begun.values(), SAVE_SECONDS, "FIRST_EXCEPTION")
                for index in [index for index, each in begun.items() if each in ended and not each.exception()]:
                    early[index] = begun.pop(index).result()
                while (verdict := early.pop(counts.total(), None)) is not None:
                    counts[f"left out, since {verdict}" if isinstance(verdict, str) else "written"] += 1
                    if not isinstance(verdict, str):
                        folder.append(verdict)
                if ended or counts.total() > done:
                    save()
                for future in ended:
                    future.result()
                if progress.is_due():
                    progress.show(counts.total(), counts.total() / len(examples))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
    return dict(counts)


def _attempt(
    work: Callable[[int, Example], Verdict], greet: Callable[[], object], index: int, example: Example
) -> Verdict:
    try:
        return work(index, example)
    except BadRequestError as error:  # A bad row, such as one that is too long, must not stop the others.
        greet()  # A wrong setting or an empty account would drop every later row too. Then this raises.
        logging.getLogger("tinsmith").warning("%s: %s", example.record.where, error)
        return "a model refused the row"


def asked(example: Example) -> dict[str, Any]:
    """The columns of a new row that say what was asked, and whether it is held out."""
    split = {} if example.held_out is None else {"split": "test" if example.held_out else "train"}
    return {"prompt": example.prompt} | ({"tools": example.tools} if example.tools else {}) | split
