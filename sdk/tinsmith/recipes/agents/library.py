"""What a search may fetch for each task: passages of the user's documents, and memories of its own successes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ...envs import Adapter, Briefing, Trajectory
from ...errors import BadRequestError
from ...retrieval import Embedder, Entry, Index, Nearest
from ...retrieval.corpus import Section, passages_of
from ...retrieval.embedder import DEFAULT_MODEL
from ..parts.config import FileSettings
from ..parts.settings import option
from .proposers import worked_example


@dataclass(frozen=True, kw_only=True)
class LibrarySettings(FileSettings):
    corpus: tuple[Path, ...] = option((), "Text, Markdown or rows to fetch from: a file, folder or glob.", free=True)
    passage_tokens: int = option(128, "The most in a passage, within the embedding model's limit.", low=16)
    max_passages: int = option(8, "The largest count to try.", low=1)
    memory: bool = option(False, "Keep the successful training episodes, and fetch the nearest as examples.")
    max_memories: int = option(4, "The largest count to try.", low=1)
    embedding_model: str | None = option(None, f"A hub name or a folder. Default: --skill's, or {DEFAULT_MODEL}.")
    query_prefix: str | None = option(None, "Goes before a task as it is embedded. Default: the model's own.")
    passage_prefix: str | None = option(None, "Likewise before a passage.")


class Library:
    def __init__(
        self, settings: LibrarySettings, given: Briefing, corpus: Sequence[Section], say: Callable[[str], None]
    ) -> None:
        """Begins with what the `given` briefing fetches. A `corpus` replaces its passages."""
        self._settings, self._say, self._successes = settings, say, list[tuple[float, Entry]]()
        self._passages, self._memories = (each.index if each else None for each in (given.passages, given.memories))
        inherited = self._passages or self._memories
        if corpus or settings.memory or inherited:
            self._embedder = _embedder(settings, inherited)
        elif settings.embedding_model:
            raise BadRequestError("there is nothing for --embedding-model to embed; give --corpus or --memory")
        if corpus:
            entries = [Entry(text) for text in passages_of(corpus, self._embedder, settings.passage_tokens)]
            say(f"the corpus has {len(entries)} passages")
            self._passages = self._index(entries, self._passages)
        elif self._passages:
            self._passages = self._index(self._passages.entries, self._passages)
        if self._memories:
            self._memories = self._index(self._memories.entries, self._memories)
        # Outdated passages must not stay just because the new ones score no higher.
        self.start = replace(
            given, passages=_moved(given.passages, self._passages), memories=_moved(given.memories, self._memories)
        )

    def remember(self, training: Sequence[Trajectory], adapter: Adapter) -> None:
        for episode in training:
            if episode.success and (text := worked_example(episode, adapter)):
                self._successes.append((episode.reward, Entry(text, episode.opening, episode.task)))

    def index_memories(self) -> None:
        """Each opening has one memory: the shortest of its episodes with the highest reward."""
        best: dict[str | None, Entry] = {}
        ranked = [entry for _, entry in sorted(self._successes, key=lambda each: (-each[0], len(each[1].text)))]
        for entry in (*ranked, *(self._memories.entries if self._memories else ())):
            best.setdefault(entry.opening, entry)
        if best:
            self._memories = self._index(list(best.values()), self._memories)
        self._say(f"the memory has {len(best)} successful episodes")

    def choices(self) -> Iterator[tuple[str, Nearest | None]]:
        """Values to try for the briefing's fields. The counts rise, so that the lowest wins a tie."""
        for kind, index, most in (
            ("passages", self._passages, self._settings.max_passages),
            ("memories", self._memories, self._settings.max_memories),
        ):
            if index:
                most = min(most, len(index.entries))
                yield kind, None
                for count in sorted({most, *(2**power for power in range(most.bit_length()))}):
                    yield kind, Nearest(index, count)

    def _index(self, entries: Sequence[Entry], old: Index | None) -> Index:
        if old and (old.embedder, old.entries) == (self._embedder, entries):
            return old
        return Index.build(self._embedder, entries)


def _moved(nearest: Nearest | None, index: Index | None) -> Nearest | None:
    """The same count, from another index."""
    return Nearest(index, nearest.count) if nearest and index else None


def _embedder(settings: LibrarySettings, inherited: Index | None) -> Embedder:
    query, passage = settings.query_prefix, settings.passage_prefix
    if settings.embedding_model or not inherited:
        return Embedder.open(settings.embedding_model or DEFAULT_MODEL, query, passage)
    own = inherited.embedder
    return Embedder(
        own.model, own.query_prefix if query is None else query, own.passage_prefix if passage is None else passage
    )
