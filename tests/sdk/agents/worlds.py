"""Environments small enough for a tiny model, and ones that misbehave."""

import itertools
import random
import time

from fastmcp import FastMCP
from openenv.core.env_server import Action, Observation, State
from openenv.core.env_server.mcp_environment import MCPEnvironment
from pydantic import field_validator

from tinsmith.envs.worlds import Criterion, Rubric, World


class Say(Action):
    text: str


class Heard(Observation):
    heard: str
    warning: str = ""


class Digits(World):
    """It wants a digit first, and always answers alike."""

    action_type, observation_type, levels, max_steps = Say, Heard, 2, 2

    def __init__(self):
        super().__init__(Rubric(Criterion("digit", lambda action, _: action.text[:1].isdigit())))

    def begin(self, chance, split, difficulty):
        return chance.choice({"train": "abcd", "selection": "efgh", "test": "ijkl"}[split]) + "?"

    def act(self, action):
        return Heard(heard="ok <|end|>", warning="!")


class Fragile(Digits):
    """Its tasks name their split, and it crashes on a word."""

    def begin(self, chance, split, difficulty):
        return split

    def act(self, action):
        return Heard(heard=None) if action.text == "boom" else super().act(action)


class Dying(Digits):
    """Only its held-out tasks work."""

    def begin(self, chance, split, difficulty):
        self.kind = split
        return super().begin(chance, split, difficulty)

    def act(self, action):
        if self.kind == "train":
            raise RuntimeError("out of tin")
        return super().act(action)


class Moody(Digits):
    """The task's name says what it will do."""

    def begin(self, chance, split, difficulty):
        self.kind = chance.choice(["sound", "crash", "timeout"])
        return f"{self.kind} {split}"

    def act(self, action):
        if self.kind == "crash":
            raise RuntimeError("out of tin")
        time.sleep(2 * (self.kind == "timeout"))
        return super().act(action)


class Adder(MCPEnvironment):
    """Made of OpenEnv's parts alone."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self):
        tools = FastMCP("adder")

        @tools.tool
        def add(a: int, b: int) -> int:
            """Adds two numbers."""
            return a + b

        super().__init__(tools)

    def reset(self, seed=None, episode_id=None, **options):
        return Observation(metadata={"task": "Add."})

    def _step_impl(self, action, timeout_s=None, **options):
        raise NotImplementedError

    @property
    def state(self):
        return State()


class Letter(Say):
    @field_validator("text")
    @classmethod
    def _short(cls, text):
        if len(text) > 1:
            raise ValueError("too long")
        return text


class Picky(Digits):
    action_type = Letter


class Unseeded(Digits):
    openings = itertools.cycle("ab")

    def begin(self, chance, split, difficulty):
        return next(self.openings)


class Quiz(Digits):
    """Forty questions, whatever the split."""

    def begin(self, chance, split, difficulty):
        return f"{chance.randrange(40)}?"


class UnseededQuiz(Quiz):
    chance = random.Random(0)

    def begin(self, chance, split, difficulty):
        return super().begin(self.chance, split, difficulty)


class Restarting(Digits):
    """Each instance goes through the same questions, whatever the seed."""

    def __init__(self):
        super().__init__()
        self.numbers = itertools.count()

    def begin(self, chance, split, difficulty):
        return f"{next(self.numbers)}?"


class ListedQuiz(Quiz):
    """It lists tasks, and its `reset` ignores them."""

    def list_splits(self):
        return ["train", "test"]

    def num_tasks(self, split):
        return 1000

    def reset(self, seed=None, episode_id=None, split=None, index=None):
        return super().reset(seed, episode_id)


class Single(Digits):
    def begin(self, chance, split, difficulty):
        return "a?"


class Hopeless(Digits):
    def __init__(self):
        World.__init__(self, Rubric(Criterion("never", lambda *_: 0)))
