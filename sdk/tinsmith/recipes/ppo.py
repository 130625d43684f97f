"""PPO with a critic: a KL penalty on each token, GAE, and several clipped updates on each batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np

import tinsmith
from tinsmith.recipes.parts import Metrics, Outcome, Run, option
from tinsmith.recipes.parts.models import open_alike
from tinsmith.recipes.rl import Monitor, Reply, Rewards, RlConfig, Rollouts, metrics
from tinsmith.recipes.rl.importance import correction
from tinsmith.recipes.rl.replies import minibatches


@dataclass(frozen=True, kw_only=True)
class PpoConfig(RlConfig):
    batch_size: int = option(16, "Prompts in a step.", low=1)
    epochs: int = option(2, "Passes over a step's samples.", low=1)
    clip: float = option(0.2, "How far the ratio may move from 1.", high=1)
    critic: str | None = option(None, "A base model or a checkpoint to start a separate critic from.")
    value_coeff: float = option(0.1, "Of the value loss, where the critic is a head on the policy.")
    value_clip: float = option(0.2, "How far a value may move in a step. 0 is no limit.")
    gamma: float = option(1.0, "The discount.", high=1)
    gae_lambda: float = option(0.95, "0 trusts the critic alone, and 1 the rewards alone.", high=1)
    kl_coeff: float = option(0.2, "The KL penalty at the start.")
    kl_target: float = option(6.0, "In nats for a reply. 0 keeps the penalty fixed.")
    kl_horizon: int | None = option(None, "In samples. Default: a tenth of the run, from one step to 10,000.", low=1)


class Item(NamedTuple):
    """A reply with a value, an advantage and a return for each token."""

    reply: Reply
    values: np.ndarray
    advantages: np.ndarray
    returns: np.ndarray


def gae(rewards: np.ndarray, values: np.ndarray, gamma: float, lam: float) -> np.ndarray:
    advantages: np.ndarray = rewards + gamma * np.append(values[1:], 0) - values
    for t in reversed(range(len(advantages) - 1)):
        advantages[t] += gamma * lam * advantages[t + 1]
    return advantages


def adapt(kl_coeff: float, kl: float, target: float, samples: int, horizon: float) -> float:
    return kl_coeff * (1 + min(max(kl / target - 1, -0.2), 0.2) * min(samples / horizon, 1)) if target else kl_coeff


def estimate(
    config: PpoConfig,
    replies: Sequence[Reply],
    log_ratios: Sequence[np.ndarray],
    critic: tinsmith.TrainingClient,
    beta: float,
) -> list[Item]:
    asked = [reply.value_datum(values=0, returns=0) for reply in replies]
    outputs, items = critic.forward(asked, "value").result().loss_fn_outputs, []
    for reply, log_ratio, output in zip(replies, log_ratios, outputs, strict=True):
        values, rewards = output["values"].to_numpy()[-reply.length :], -beta * log_ratio
        rewards[-1] += reply.reward
        advantages = gae(rewards, values, config.gamma, config.gae_lambda)
        items.append(Item(reply, values, advantages, advantages + values))
    every = np.concatenate([item.advantages for item in items])
    mean, deviation = every.mean(), np.sqrt(every.var(ddof=len(every) > 1) + 1e-8)
    return [item._replace(advantages=(item.advantages - mean) / deviation) for item in items]


def update(
    run: Run,
    config: PpoConfig,
    policy: tinsmith.TrainingClient,
    critic: tinsmith.TrainingClient,
    items: Sequence[Item],
    corrected: Metrics,
) -> Metrics:
    weight, shared = 1 / sum(item.reply.length for item in items), critic is policy
    options = {"clip_low_threshold": 1 - config.clip, "clip_high_threshold": 1 + config.clip}
    options |= {"entropy_coeff": config.entropy_coeff, "temperature": config.temperature, **corrected}
    acting, valuing = [], []
    for reply, values, advantages, returns in items:
        critique = {"values": values, "returns": returns}
        rows = {"advantages": advantages} | (critique if shared else {})
        acting.append(reply.datum(**rows, loss_weights=weight))
        valuing.append(reply.value_datum(**critique, loss_weights=weight))
    clipping = {"value_clip": config.value_clip}
    if shared:
        return run.update(policy, acting, "ppo", options | clipping | {"value_coeff": config.value_coeff})
    return run.update(critic, valuing, "value", clipping) | run.update(policy, acting, "ppo", options)


def train(config: PpoConfig, service: tinsmith.ServiceClient) -> Outcome:
    with Run("ppo", config, service, "prompts", room=config.max_tokens) as run:
        rewards = Rewards(config, service, run.files.examples)
        if config.critic:
            open_alike(service, "critic", config.critic, run.base_model, run.renderer)
        reference = run.reference(config.reference, config.temperature)
        monitor, policy = Monitor(run, config, rewards, reference), run.trainer(scalar_head=not config.critic)
        critic = run.trainer("critic", config.critic, scalar_head=True) if config.critic else policy
        rollouts = Rollouts(run, config, policy, rewards)

        for step in run.steps(lambda: monitor.evaluate(policy)):
            replies = [reply for group in rollouts.take() for reply in group]
            frozen = reference.logprobs([reply.sequence for reply in replies])
            log_ratios = [reply.log_ratio(own) for reply, own in zip(replies, frozen, strict=True)]
            beta, kl = run.state.get("kl_coeff", config.kl_coeff), fmean(own.sum() for own in log_ratios)
            items = estimate(config, replies, log_ratios, critic, beta)

            corrected, parts = correction(config, policy, replies), minibatches(items, config, step)
            updates = [update(run, config, policy, critic, part, corrected) for part in parts]
            run.log(metrics.of_updates(updates) | {"kl": kl, "kl_coeff": beta})
            horizon = config.kl_horizon or min(run.total_steps * len(replies) / 10, 10_000)
            run.state["kl_coeff"] = adapt(beta, kl, config.kl_target, len(replies), horizon)
        return run.outcome(drop_head=critic is policy)
