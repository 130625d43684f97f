"""Scores an agent's answer, with the sources of `train grpo` and with a rubric."""

import asyncio
import inspect
from collections.abc import Sequence
from types import SimpleNamespace

from ..._loading import load_named
from ...chat import Message
from ...clients.service import ServiceClient
from ...data import Example, Record
from ...data.preparing import Row
from ...envs import Trajectory
from ...errors import RequestFailedError
from ...programs.results import NoResult, Result, result_of
from ...types import SampledSequence
from ..rl.config import RewardSettings
from ..rl.replies import Reply
from ..rl.rewards import Scores
from .sources import SourceConfig


class Grader:
    def __init__(self, config: SourceConfig, service: ServiceClient | None, records: Sequence[Record]) -> None:
        self._name, self._rewards = config.rubric, None
        self._rubric = load_named(config.rubric, "rubric", "FILE.py:NAME or MODULE:NAME") if config.rubric else None
        if config.reward:
            own = RewardSettings(reward=config.reward, judge_question=config.judge_question)
            examples = [Example(record, "prompt", []) for record in records]
            self._rewards = Scores(own, service, examples)

    def grade(
        self, answer: str, record: Record, episode: Trajectory, chat: list[Message]
    ) -> tuple[float, dict[str, float]]:
        """The reward and the scores. `chat` has the messages that the model was last given."""
        reward, scores = 0.0, dict[str, float]()
        if self._rewards:
            example = Example(record, "prompt", chat or [{"role": "user", "content": episode.opening}])
            said = [segment for own in episode.sequences for segment in own.segments if segment.role == "action"]
            tokens, stopped = [token for segment in said for token in segment.tokens], episode.ending == "done"
            sample = SampledSequence(tokens, [], "stop" if stopped else "length", episode.weight_version)
            reply = Reply(Row(example, []), sample, answer, message={"role": "assistant", "content": answer})
            self._rewards.score([reply])
            reward, scores = reply.reward, reply.scores
        if self._rubric:
            result = self._by_rubric(answer, SimpleNamespace(task=episode.task, messages=chat, metadata={}), record)
            reward, scores = reward + result.rewards["rubric"], scores | result.scores
        return reward, scores

    def _by_rubric(self, answer: str, observation: SimpleNamespace, record: Record) -> Result:
        assert self._rubric
        try:
            score = self._rubric(answer, observation)
            score = asyncio.run(score) if inspect.iscoroutine(score) else score
            return result_of({"reward": float(score), "scores": observation.metadata.get("scores")}, ["rubric"], ())
        except NoResult:
            raise RequestFailedError(f"{self._name} gave no finite score for {record.where}") from None
        except Exception as error:
            raise RequestFailedError(
                f"{self._name} raised {type(error).__name__}: {error}, on {record.where}"
            ) from error
