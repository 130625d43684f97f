"""Distillation: move the student's distribution of each next token towards a teacher's."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

import tinsmith
from tinsmith.chat import Rendered
from tinsmith.recipes.parts import Config, Metrics, Outcome, Run, option
from tinsmith.recipes.parts.hints import Hints, HintSettings
from tinsmith.recipes.parts.teacher import Likeliest, Teacher


@dataclass(frozen=True, kw_only=True)
class DistillConfig(HintSettings, Config):
    teacher: str | None = option(None, "A base model or a checkpoint. Default: --model, given a hint or the like.")
    replies: Literal["student", "teacher", "data"] = option(
        "student", "Whose replies to train on. The student's are on-policy, and the others off-policy."
    )
    top_k: int = option(20, "How many of the likeliest tokens are compared at each position.", low=1, high=256)
    group_size: int = option(2, "Samples of each prompt.", low=1)
    max_tokens: int = option(256, "Of a sample.", low=1)
    logged_rollouts: int = option(
        16, "How many of each step's samples to store with the run, in whole groups.", free=True
    )
    learning_rate: float = option(3e-4, "At its peak.")
    eval_every: int = option(10, "Steps. The start and the end are always evaluated.", low=1)


@dataclass(frozen=True)
class Lesson:
    """Weighted targets for each token of a reply. Their cross-entropy has the gradient of the KL divergence."""

    sequence: Rendered
    tokens_RK: np.ndarray
    weights_RK: np.ndarray
    kl: float
    """Summed over the reply. Off-policy, it still lacks the student's cross-entropy."""

    def datum(self, scale: float) -> tinsmith.Datum:
        shape, reply = (len(self.sequence.mask), self.tokens_RK.shape[1]), self.sequence.mask > 0
        tokens_TK, weights_TK = np.zeros(shape, np.int64), np.zeros(shape, np.float32)
        tokens_TK[reply], weights_TK[reply] = self.tokens_RK.clip(min=0), self.weights_RK * scale
        return self.sequence.datum(target_tokens=tokens_TK, weights=weights_TK)


def reverse_kl(sequence: Rendered, student: Likeliest, teacher_RK: np.ndarray) -> Lesson:
    """An unbiased estimate. The student's top-k count exactly, and the last column, its sample, stands for the rest."""
    tokens_RK, shares_RK = student.tokens_RK, np.exp(student.logprobs_RK)
    shares_RK[:, -1] = (tokens_RK[:, :-1] != tokens_RK[:, -1:]).all(1)
    gaps_RK = student.logprobs_RK - teacher_RK
    # A baseline that does not depend on the sample lowers the variance, and adds no bias.
    baseline_R = np.average(gaps_RK[:, :-1], 1, shares_RK[:, :-1])
    return Lesson(sequence, tokens_RK, shares_RK * (baseline_R[:, None] - gaps_RK), (shares_RK * gaps_RK).sum())


def forward_kl(sequence: Rendered, teacher: Likeliest) -> Lesson:
    """From the teacher's top-k, scaled to sum to 1."""
    logprobs_RK = teacher.logprobs_RK - np.logaddexp.reduce(teacher.logprobs_RK, 1, keepdims=True)
    weights_RK = np.exp(logprobs_RK) * sequence.weights[sequence.mask > 0, None]
    return Lesson(sequence, teacher.tokens_RK, weights_RK, (weights_RK * logprobs_RK).sum())


def lessons(
    run: Run, config: DistillConfig, trainer: tinsmith.TrainingClient, teacher: Teacher, held_out: bool
) -> list[Lesson]:
    """Held-out prompts get one sample each, always with the same seeds."""
    rows = run.rows.held_out if held_out else run.batch()
    ours = [sequence for row in rows for sequence in row.sequences]
    theirs = [sequence for row in rows for sequence in teacher.read(row)]
    if config.replies == "data":
        return list(map(forward_kl, ours, teacher.likeliest(theirs, config.top_k)))

    on_policy, asked = config.replies == "student", []
    writer = trainer.save_weights_and_get_sampling_client() if on_policy else teacher.sampler
    stream, count = (0, 1) if held_out else (run.step, config.group_size)
    for place, prompt in enumerate(ours if on_policy else theirs):
        seed, ends = int(np.random.default_rng([config.seed, stream, place]).integers(2**63)), run.renderer.end_tokens
        params = tinsmith.SamplingParams(max_tokens=config.max_tokens, seed=seed, stop=ends or None, skip_draws=True)
        asked.append(writer.sample(prompt.tokens, count, params, topk_sample_logprobs=config.top_k))
    samples = [(place, sample) for place, future in enumerate(asked) for sample in future.result().sequences]
    samples = [(place, sample) for place, sample in samples if max(sample.tokens) < teacher.shared_tokens]
    if not held_out:
        logged = [(place, sample) for place, sample in samples if place * count < config.logged_rollouts]
        rollouts = [tinsmith.Rollout(run.segments(rows[place], sample), group=str(place)) for place, sample in logged]
        run.report.log_rollouts(run.step, rollouts)

    replies = [Rendered.of_reply(ours[place].tokens, sample.tokens) for place, sample in samples]
    choices = [teacher.choices(sample, with_own=on_policy) for _, sample in samples]
    if not on_policy:
        return list(map(forward_kl, replies, choices))
    read = [Rendered.of_reply(theirs[place].tokens, sample.tokens) for place, sample in samples]
    return list(map(reverse_kl, replies, choices, teacher.logprobs(read, [each.tokens_RK for each in choices])))


def train(config: DistillConfig, service: tinsmith.ServiceClient) -> Outcome:
    hints, name = Hints(config), config.teacher or config.model
    if name == config.model and not hints:
        raise tinsmith.BadRequestError("the teacher is the student; give --teacher, --hint, --document or --skill")
    room = 0 if config.replies == "data" else config.max_tokens
    with Run("distill", config, service, "prompts" if room else "replies", room, hints.digests()) as run:
        teacher, trainer = Teacher(run, name, hints, room), run.trainer()

        def take(held_out: bool) -> Metrics:
            """The service sums, so the scale makes the loss a mean over the batch's tokens."""
            if not (batch := lessons(run, config, trainer, teacher, held_out)):
                return {}
            tokens = sum(lesson.sequence.loss_tokens for lesson in batch)
            data, kl = [lesson.datum(1 / tokens) for lesson in batch], sum(lesson.kl for lesson in batch) / tokens
            sums = {} if held_out else run.update(trainer, data, "cross_entropy")
            if config.replies != "student":
                sums = sums or trainer.forward(data, "cross_entropy", skip_unused_logprobs=True).result().metrics
                kl += sums["loss:sum"]
            metrics = {"teacher_kl": kl, "length": tokens / len(batch)}
            return metrics if held_out else metrics | {"loss": kl, "grad_norm": sums["grad_norm"]}

        for _ in run.steps(lambda: take(held_out=True)):
            run.log(take(held_out=False))
        return run.outcome()
