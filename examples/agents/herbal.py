"""Questions about 400 invented plants, whose handbook is too long for a small model's context.

`python examples/agents/herbal.py FILE.md` writes the handbook. The questions use other words than it does.
"""

import itertools
import random
import re
import sys
from pathlib import Path

from openenv.core.env_server import Action, Observation
from pydantic import Field

from tinsmith.envs.worlds import Criterion, Rubric, World

VALUES = {
    "colour": ["red", "blue", "yellow", "white", "purple", "orange", "pink", "black"],
    "month": ["January", "February", "March", "April", "June", "July", "September", "October"],
    "place": ["marsh", "desert", "forest", "meadow", "cave", "beach", "mountain", "river"],
    "pest": ["slug", "beetle", "rabbit", "moth", "deer", "goat", "snail", "aphid"],
}
ENTRY = "Its flowers are {colour}. Sow it in {month}. It grows wild by the {place}. Its chief pest is the {pest}."
QUESTIONS = {
    "colour": ["What colour are the petals of {}?", "Which shade does {} have when it blooms?"],
    "month": ["In which month should I plant {} seeds?", "When do {} seeds go into the ground?"],
    "place": ["What is the natural habitat of {}?", "Where would I find {} in nature?"],
    "pest": ["Which animal damages {} the most?", "What creature should I keep away from my {}?"],
}


def invent(count):
    chance = random.Random(0)
    syllables = [
        "bel cor dra fen gal hes jun kro lum mor nav pel quin ros tav vor",
        "a e i o u",
        "bex dil fam goth lisk mond nith pra rum sel tha wick",
    ]
    names = chance.sample(["".join(parts).title() for parts in itertools.product(*map(str.split, syllables))], count)
    return {name: {kind: chance.choice(values) for kind, values in VALUES.items()} for name in names}


PLANTS = invent(400)
SPLITS = {"train": list(PLANTS)[:200], "selection": list(PLANTS)[200:280], "test": list(PLANTS)[280:]}


def handbook():
    return "\n".join(f"## {name}\n\n{ENTRY.format(**PLANTS[name])}\n" for name in sorted(PLANTS))


class Reply(Action):
    answer: str = Field(description="One word.")


class Verdict(Observation):
    said: str


class Herbal(World):
    action_type, observation_type, max_steps = Reply, Verdict, 1

    def __init__(self):
        super().__init__(Rubric(Criterion("right", lambda action, _: self.named(action) == [self.answer])))

    def begin(self, chance, split, difficulty):
        plant, self.kind = chance.choice(SPLITS[split]), chance.choice(list(VALUES))
        self.answer = PLANTS[plant][self.kind]
        return chance.choice(QUESTIONS[self.kind]).format(plant)

    def act(self, action):
        return Verdict(said=f"The answer is {self.answer}.")

    def named(self, action):
        """The values of any kind in the answer, so that copying a whole entry earns nothing."""
        values = itertools.chain(*VALUES.values())
        return [value for value in values if re.search(rf"\b{value}(e?s)?\b", action.answer, re.I)]


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(handbook())
