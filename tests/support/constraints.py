"""Constrained samples on the engine as a library."""

import json
import random
import re
from contextlib import closing

from tests.support.engines import sample_job
from tinsmith_worker.sampling.grammars.process import Compiler

PATTERN = r"[a-c]{2,5}( é| tin)?=[0-9]{1,3}"


class Late:
    """Masks that often miss their pass."""

    def __init__(self, constraint, seed):
        self.matcher, self._constraint, self._random = constraint.matcher, constraint, random.Random(seed)

    def exchange(self, seconds):
        if self._random.random() < 0.2:
            self._constraint.exchange(60)


def compiler_for(engine):
    return closing(Compiler(engine.tokenizer, engine.model.vocab_size))


def constrained(constraint, prompt=(5, 6, 7), count=1, **options):
    job = sample_job(prompt, count, **{"max_tokens": 120, "stop_at_eos": True} | options)
    job.constraint = constraint
    return job


def schema_of(compiler, schema):
    return compiler.compile("json_schema", json.dumps(schema))


def texts(engine, result):
    """Of samples that must all have stopped, without their stop tokens."""
    assert all(completion.stopped for completion in result.completions)
    return [engine.tokenizer.decode(completion.tokens[:-1]) for completion in result.completions]


def assert_match(engine, result, pattern=PATTERN):
    for text in texts(engine, result):
        assert re.fullmatch(pattern, text), text
