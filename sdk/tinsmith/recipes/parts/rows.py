"""A recipe's training and held-out rows, and the order of training."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ...chat import Renderer
from ...data import Data, DataError, Example, Examples, read_examples
from ...data.index import Joined
from ...data.preparing import Use, adapt, hold_out, render
from ...data.rows import LazyRows, Row
from ...data.unshown import unshown_columns, unshown_keys
from . import scope
from .config import Config


@dataclass
class Rows:
    train: Sequence[Row]
    """Each is rendered when it is asked for."""
    held_out: list[Row]
    seed: int
    _orders: dict[int, np.ndarray] = field(default_factory=dict)

    def at(self, position: int) -> Row:
        """The row at `position`. Each epoch's shuffle derives from the seed, so a resume needs only the position."""
        epoch, place = divmod(position, len(self.train))
        if (order := self._orders.get(epoch)) is None:
            order = np.random.default_rng([self.seed, epoch]).permutation(len(self.train))
            self._orders = {epoch: order}
        return self.train[int(order[place])]


def read_once(data: Data, config: Config) -> Examples:
    """A sweep's runs share what is read. The result is kept with `data`, so that no other object gets its id."""
    key = id(data), config.column, config.ignore_column, config.encoding
    return scope.shared(key, lambda: (data, read_examples(data, config.columns, config.encoding)))[1]


class Files:
    """A recipe's data files. They are read on construction, so that a bad row is reported before any other work."""

    def __init__(self, config: Config, use: Use, say: Callable[[str], None]) -> None:
        self._config, self._use, self._say = config, use, say
        self._examples = [self._read(data) for data in (config.data, *filter(None, [config.eval_data]))]
        digests = [part.digest for examples in self._examples for part in examples.records.parts]
        self.digest = hashlib.sha256(b"".join(digests)).hexdigest()

    @property
    def examples(self) -> Sequence[Example]:
        return Joined(self._examples)

    @property
    def have_tools(self) -> bool:
        return any(layout.has_tools for examples in self._examples for layout in examples.layouts())

    def rows(self, renderer: Renderer, limit: int) -> Rows:
        config = self._config
        train, *given = (self._render(examples, renderer, limit) for examples in self._examples)
        train, held_out = hold_out(train, 0 if given else config.eval_share, config.eval_rows)
        if given and held_out:
            self._say(f"left out {len(held_out)} rows of {train.examples.name} that its split column holds out")
        held_out = given[0] if given else held_out
        if not train:
            raise DataError(f"{train.examples.name} has no row left to train on")
        used = f", of which {config.eval_rows} are evaluated" if len(held_out) > config.eval_rows else ""
        self._say(f"{len(train)} training rows and {len(held_out)} held out{used}")
        # Evenly spaced, in case the file is sorted.
        places = np.linspace(0, len(held_out) - 1, min(len(held_out), config.eval_rows)).round()
        return Rows(train, [held_out[int(place)] for place in places], config.seed)

    def _read(self, data: Data) -> Examples:
        def adapted() -> tuple[Examples, list[str]]:
            examples, notes = adapt(read, self._use)
            if unused := unshown_columns(examples, self._use):
                notes.append(f"the model is not shown these columns of {examples.name}: {', '.join(unused)}")
            return examples, notes

        read = read_once(data, self._config)
        examples, notes = scope.shared((read, self._use), adapted)
        self._tell(notes)
        return examples

    def _render(self, examples: Examples, renderer: Renderer, limit: int) -> LazyRows:
        def rendered() -> tuple[LazyRows, list[str]]:
            rows, notes = render(examples, renderer, limit, config.overlong)
            if unused := ", ".join(unshown_keys(examples, renderer)):
                notes.append(f"the model is not shown these keys of the messages in {examples.name}: {unused}")
            return rows, notes

        config = self._config
        chat = config.model, config.chat_template, config.template, config.template_option
        rows, notes = scope.shared((examples, chat, limit, config.overlong), rendered)
        self._tell(notes)
        return rows

    def _tell(self, notes: Sequence[str]) -> None:
        for note in notes:
            self._say(note)
