"""Each command learns, on a tiny model, by the measure of its held-out rows."""

from dataclasses import replace
from statistics import fmean

import pytest

import tinsmith
from tests.support.commands import write_rows
from tinsmith._transport import decode
from tinsmith.recipes.rl import Rollouts
from tinsmith.recipes.rl.rollouts import next_room

REWARDS = "tests.sdk.recipes.rewards"
RL = ["--max-tokens=4", "--learning-rate=3e-3", "--rank=4", "--eval-share=0.3", "--eval-every=100"]


def change(outcome, name):
    return outcome["lines"][-1][f"eval/{name}"] - outcome["lines"][0][f"eval/{name}"]


def test_sft_and_its_record(train, client, tmp_path):
    outcome = train("sft", "--learning-rate=1e-2", "--warmup-steps=1", "--schedule=cosine", "--tensorboard")
    assert change(outcome, "loss") < -1
    assert [line["step"] for line in outcome["lines"]] == list(range(9))
    rates = [line["learning_rate"] for line in outcome["lines"][1:]]
    assert rates[:2] == [5e-3, 1e-2] and rates[1:] == sorted(rates[1:], reverse=True) and 0 < rates[-1] < 1e-3
    stored = client.create_rest_client().get_metrics(outcome["run_id"]).result()
    assert stored["loss"] == {line["step"]: line["loss"] for line in outcome["lines"][1:]}
    assert b"eval/loss" in next((tmp_path / "out/tensorboard").iterdir()).read_bytes()


@pytest.mark.parametrize("method", ["reward", "dpo", "ipo", "kto", "orpo"])
def test_preferences(train, method):
    outcome = train(method, "--learning-rate=3e-3", "--steps=6")
    assert outcome["metrics"]["eval/accuracy"] == 1
    assert change(outcome, "loss") < 0 < change(outcome, "margin")


@pytest.mark.parametrize("variant", ["grpo", "dr_grpo", "dapo", "gspo", "cispo"])
def test_grpo(train, primed, variant):
    outcome = train("grpo", *RL, "--steps=5", f"--variant={variant}", f"--reward={REWARDS}:digits", start=primed)
    assert change(outcome, "reward") > 0.2
    assert max(line["sampler_gap"] for line in outcome["lines"][1:]) < 1e-4


@pytest.mark.parametrize("separate", [False, True], ids=["a head on the policy", "a critic of its own"])
def test_ppo(train, model, primed, separate):
    flags = ["--steps=5", "--batch-size=24", "--kl-coeff=0.001", *[f"--critic={model}"] * separate]
    outcome = train("ppo", *RL, *flags, f"--reward={REWARDS}:digits", start=primed)
    assert change(outcome, "reward") > 0.2
    first, *later = (line["value_loss"] for line in outcome["lines"][1:])
    # A head on the policy first falls behind, since the policy's features move under it.
    assert min(later) < (first if separate else 0.8 * later[0])


def test_asynchronous_rl_learns_from_stale_samples(train, primed, client):
    outcome = train("grpo", *RL, "--steps=7", "--steps-ahead=2", f"--reward={REWARDS}:digits", start=primed)
    assert change(outcome, "reward") > 0.15
    assert 0 < max(line["staleness"] for line in outcome["lines"][1:]) <= 3
    assert max(line["sampler_gap"] for line in outcome["lines"][1:]) > 0.01
    rollouts = client.create_rest_client().list_rollouts(outcome["run_id"], limit=1000).result()
    assert len(rollouts) == 7 * 16
    assert len({rollout.weight_version for rollout in rollouts}) > 3


def test_asynchronous_rl_learns_from_inflight_weights_and_counts_staleness_by_token(train, primed, monkeypatch):
    taken, take = [], Rollouts.take

    def spy(self, *wanted):
        batch = take(self, *wanted)
        taken.append([version for group in batch for reply in group for version in reply.sample.token_versions])
        return batch

    published, publish = [], tinsmith.TrainingClient.save_weights_and_get_sampling_client

    def publishing(self, kind="snapshot"):
        sampler = publish(self, kind=kind)
        published.extend([sampler.weight_version] * (kind == "inflight"))
        return sampler

    monkeypatch.setattr(Rollouts, "take", spy)
    monkeypatch.setattr(tinsmith.TrainingClient, "save_weights_and_get_sampling_client", publishing)
    outcome = train(
        "grpo", *RL, "--steps=7", "--steps-ahead=2", "--inflight", f"--reward={REWARDS}:digits", start=primed
    )
    assert change(outcome, "reward") > 0.15
    expected = [fmean(step - published.index(each) for each in versions) for step, versions in enumerate(taken)]
    assert [line["staleness"] for line in outcome["lines"][1:]] == pytest.approx(expected) and any(expected)


@pytest.mark.parametrize(
    ("method", "flags"), [("grpo", ["--variant=gspo"]), ("grpo", ["--minibatches=2"]), ("ppo", [])]
)
def test_another_engine_s_gap_is_corrected_and_shown_and_not_clipped(train, primed, monkeypatch, method, flags):
    def skewed(*args):
        response = read(*args)
        for sample in response.sequences:
            sample.logprobs[:] = [logprob - 1 for logprob in sample.logprobs]
        return replace(response, engine="vllm")

    read = decode.sample_response
    monkeypatch.setattr(decode, "sample_response", skewed)
    flags = [*RL, *flags, "--steps=1", "--learning-rate=1e-7", f"--reward={REWARDS}:digits"]
    line = train(method, *flags, start=primed)["lines"][1]
    assert (line["sampler_gap"], line["truncated_fraction"], line["clip_fraction"]) == pytest.approx(
        (1, 1, 0), abs=1e-4
    )


@pytest.mark.parametrize(("steps_to_finish", "expected"), [(1, 9), (2, 13), (4, 20), (8, 20)])
def test_sampling_runs_only_as_far_ahead_as_it_must(steps_to_finish, expected):
    """A step takes four groups, so it needs four open for each step that they take to finish, and five ready."""
    rooms, started = [20], []
    for step in range(100):
        rooms.append(next_room(rooms[-1], sum(step - at >= steps_to_finish for at in started), 4, 8, 20))
        started = (started + [step] * (round(rooms[-1]) - len(started)))[4:]
    assert fmean(rooms[50:]) == pytest.approx(expected, abs=1)


def test_the_kl_starts_at_zero_at_any_temperature(train, primed):
    lines = train("ppo", *RL, "--steps=1", "--temperature=2", "--reward=length", start=primed)["lines"]
    assert [lines[0]["eval/kl"], lines[1]["kl"]] == pytest.approx([0, 0], abs=1e-4)


def test_samples_that_are_too_stale_are_dropped(train):
    lines = train("grpo", *RL, "--steps=3", "--steps-ahead=1", "--max-staleness=0", "--reward=length")["lines"][1:]
    assert [line["staleness"] for line in lines] == [0] * 3
    assert sum(line["stale_groups"] for line in lines) >= 4


def test_dapo_replaces_groups_that_teach_nothing(train, tmp_path):
    (tmp_path / "mine.py").write_text("def some(tokens, varied):\n    return tokens[0] * varied\n")
    data = write_rows(tmp_path / "a.jsonl", [{"prompt": f"p{n}", "Varied": n % 2} for n in range(40)])
    outcome = train("grpo", *RL, "--steps=2", "--variant=dapo", f"--reward={tmp_path}/mine.py:some", data=data)
    assert sum(line["skipped_groups"] for line in outcome["lines"][1:]) >= 2


def test_the_pipeline_and_its_ensemble(train, primed, client, tmp_path):
    flags = [*RL, "--steps=5", "--batch-size=16", "--sft-steps=1", "--sft-learning-rate=1e-4", "--kl-coeff=0.001"]
    flags += ["--reward-models=2", "--ensemble=min", "--reward-steps=6", "--reward-learning-rate=3e-3"]
    flags += [f"--evaluator={REWARDS}:digits"]
    outcome = train("rlhf", *flags, start=primed)
    assert change(outcome, "reward") > 0 and change(outcome, "evaluator") > 0.1
    assert {path.parent.name for path in tmp_path.glob("out/*/state.json")} == {"sft", "reward-0", "reward-1"}
    runs = client.create_rest_client().list_training_runs(limit=1000).result().cursor.total_count
    assert train("rlhf", *flags, start=primed) == outcome, "the same command finds all of it done"
    assert client.create_rest_client().list_training_runs(limit=1000).result().cursor.total_count == runs
    assert "sft_steps cannot change" in train("rlhf", *flags, "--sft-steps=2", start=primed, fail=True)
    assert not client.create_rest_client().get_weights_info_by_tinker_path(outcome["path"]).result().scalar_head
    assert (
        client.create_sampling_client(outcome["best_path"])
        .sample([1], 1, tinsmith.SamplingParams(max_tokens=2))
        .result()
    )


@pytest.mark.parametrize(
    ("method", "flag", "message"),
    [
        ("sft", "--learning-rate=nan", "learning_rate is nan"),
        ("sft", "--max-length=4", "pairs.jsonl:1: the row has 7 tokens"),
        ("sft", "--column=prompt", "write NAME=YOURS"),
        ("grpo", "--seed=0", "pairs.jsonl:1: the row has no answer"),
        ("grpo", "--reward=nowhere.py:f", "cannot load nowhere.py"),
        ("grpo", f"--reward={REWARDS}:needs_a_column", "takes difficulty, which is no column"),
        ("ppo", "--max-tokens=256", "leaves no room"),
        ("rlhf", "--max-tokens=254", "the row has 3 tokens and the limit is 2"),
        ("rlhf", "--evaluator=nothing", "is no source of scores"),
    ],
)
def test_a_mistake_is_named_before_any_run_is_made(train, client, method, flag, message):
    before = client.create_rest_client().list_training_runs().result().cursor.total_count
    assert message in train(method, flag, fail=True)
    assert client.create_rest_client().list_training_runs().result().cursor.total_count == before


def test_a_reward_that_is_no_number_names_its_row(train):
    assert "broken gave nan on the reply" in train("grpo", *RL, f"--reward={REWARDS}:broken", fail=True)
