"""A model's replies to a file's prompts, as rows to train on. As text, they can teach a model with other tokens."""

import json
import random
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from statistics import fmean

import tinsmith
from tinsmith.chat import as_text
from tinsmith.data import Example, read_examples
from tinsmith.data.examples import COLUMNS
from tinsmith.data.preparing import Row, adapt
from tinsmith.models import MODEL_NAMES, open_model
from tinsmith.protocol.masking import without_secrets
from tinsmith.recipes.parts import option
from tinsmith.recipes.parts.hints import Hints, HintSettings
from tinsmith.recipes.parts.row_by_row import GREETING, RowByRowConfig, Verdict, asked, write_each
from tinsmith.recipes.rl import Reply
from tinsmith.recipes.rl.config import SOURCES, RewardSettings, Source
from tinsmith.recipes.rl.rewards import Scores, weighted
from tinsmith.recipes.rl.sources import models_of


@dataclass(frozen=True, kw_only=True)
class GenerateConfig(HintSettings, RewardSettings, RowByRowConfig):
    model: str = option(about=f"Who writes the replies: {MODEL_NAMES}.")
    max_tokens: int = option(1024, "Of a reply. One that reaches it is not written.", low=1)
    best_of: int = option(1, "Replies to each prompt, of which the one with the highest reward is kept.", low=1)
    reward: tuple[Source, ...] = option((), f"[WEIGHT:]SOURCE, where SOURCE is {SOURCES}. Functions run in threads.")
    min_reward: float | None = option(None, "Leave out a row whose best reply has less.", low=-1e30)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.reward and (self.best_of > 1 or self.min_reward is not None):
            raise tinsmith.BadRequestError("--best-of and --min-reward need a --reward, such as answer")
        if self.best_of > 1 and not self.temperature:
            raise tinsmith.BadRequestError("at temperature 0 all replies are alike; raise it, or leave out --best-of")

    @property
    def models(self) -> list[str | None]:
        return [self.model, *(model for source in self.reward for model in models_of(weighted(source)[1]))]


def generate(config: GenerateConfig, service: tinsmith.ServiceClient | None) -> dict[str, float]:
    """Gives the counts of rows, and with a reward its mean over the written ones."""
    examples, hints = adapt(read_examples(config.data, config.columns, config.encoding), "prompts")[0], Hints(config)
    scores = Scores(config, service, examples) if config.reward else None
    hints.require_column(examples)
    model = open_model(service, config.model, config.renderer)

    def answer(index: int, example: Example) -> Verdict:
        told, seed = hints.told(example), random.Random(f"{config.seed} {index}").getrandbits(63)
        params = tinsmith.SamplingParams(max_tokens=config.max_tokens, temperature=config.temperature, seed=seed)
        written = model.write_several(told.prompt, config.best_of, params, told.tools)
        replies = [Reply(Row(example, []), each.sample, each.text, message=each.message) for each in written]
        if not (replies := [reply for reply in replies if reply.finished]):
            return "the reply reached max_tokens"
        if not (replies := [reply for reply in replies if reply.message["content"] or "tool_calls" in reply.message]):
            return "the reply was empty"
        if scores:
            scores.score(replies)
        best = max(replies, key=attrgetter("reward"))
        if config.min_reward is not None and best.reward < config.min_reward:
            return "no reply had min_reward"
        text = as_text(best.message)
        own = {"completion": text if text == best.message["content"] else [best.message]}
        own |= {"source": "model-generated", "model": without_secrets(config.model)}
        return _carried(example) | asked(example) | own | ({"reward": best.reward} if scores else {})

    greet = partial(model.write, GREETING, config.max_tokens, config.temperature, 0)
    counts = write_each(config, "generate", examples, hints.digests(), answer, greet)
    if not (scores and counts["written"]):
        return {**counts}
    with config.out.open("rb") as rows:
        return {**counts, "mean_reward": fmean(json.loads(row)["reward"] for row in rows)}


def _carried(example: Example) -> dict[str, object]:
    """The row's other columns, which a later reward may need."""
    kept = {name: value for name, value in example.record.fields.items() if name == "answer" or name not in COLUMNS}
    return dict(json.loads(json.dumps(kept, default=str)))  # Parquet has dates and decimals.
