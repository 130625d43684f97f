"""GRPO and ECHO: gradients against stock PEFT, and runs that learn."""

from importlib import import_module

import pytest
import torch

import tinsmith
from tests.sdk.recipes.priming import prime
from tests.support.adapters import gradient_error, load, save_peft_adapter, stored_tensors
from tests.support.chats import assistant, user
from tests.support.commands import read_rows, tinsmith_command
from tests.support.models import byte_tokenizer
from tinsmith.chat import Renderer
from tinsmith.envs import Segment, Trajectory
from tinsmith.recipes.agents.train import batch

pytestmark = pytest.mark.slow

DIGITS = "tests.sdk.agents.worlds:Digits"
ROLES = ["context", "action", "context", "env_output", "warning", "action", "env_output"]


@pytest.fixture
def policy(client, model, tmp_path):
    adapted = save_peft_adapter(load(model), tmp_path / "adapter", target_modules="all-linear")
    adapted.path = client.create_rest_client().import_adapter(tmp_path / "adapter").result().path
    return adapted


def logprobs(model, tokens):
    ids = torch.tensor([tokens])
    return model(input_ids=ids[:, :-1]).logits[0].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]


def episodes(policy, rewards):
    """Of unlike lengths, and drawn by a sampler so stale that clipping acts."""
    torch.manual_seed(0)
    for reward in rewards:
        parts = [(role, torch.randint(256, [int(torch.randint(1, 5, []))]).tolist()) for role in ROLES]
        parts[0] = ("context", [1, 2, 3])
        fresh = logprobs(policy, [token for _, tokens in parts for token in tokens]).detach()
        stale = iter([0, *(fresh + torch.randn_like(fresh) * 0.4).tolist()])
        drawn = [[next(stale) for _ in tokens] for _, tokens in parts]
        yield Trajectory(
            {},
            reward=reward,
            segments=[Segment(r, "", t, q * (r == "action")) for (r, t), q in zip(parts, drawn, strict=True)],
        )


@pytest.mark.parametrize(
    ("echo", "rewards"), [(0, [0, 1, 3]), (0.3, [1, 1, 1]), (0.3, [0, 1, 3])], ids=["GRPO", "scaled SFT", "both"]
)
def test_the_gradient(policy, client, service, echo, rewards):
    group, scores = list(episodes(policy, rewards)), torch.tensor(rewards, dtype=torch.float32)
    acting, predicting = [], []
    for episode, advantage in zip(group, (scores - scores.mean()) / (scores.std() + 1e-4), strict=True):
        rows, start = logprobs(policy, episode.tokens), -1
        for segment in episode.segments:
            own, start = rows[max(start, 0) : start + len(segment.tokens)], start + len(segment.tokens)
            if segment.role == "action":
                ratio = (own - torch.tensor(segment.logprobs)).exp()
                acting.append(-torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage))
            predicting += [-own] * (segment.role == "env_output")
    (loss := torch.cat(acting).mean() + echo * torch.cat(predicting).mean()).backward()

    trainer = client.create_training_client_from_state(policy.path)
    ours = trainer.forward_backward(batch([group], echo), "ppo", skip_unused_logprobs=True).result().metrics
    assert ours["loss:sum"] == pytest.approx(loss.item(), abs=1e-5) and ours["clip_fraction:mean"] >= 0.1 * (not echo)
    assert gradient_error(stored_tensors(service, trainer.save_state("s").result().path, "gradient"), policy) < 1e-4


@pytest.mark.parametrize("loss", ["importance_sampling", "ppo", "cispo", "dro", "gspo", "stable_reinforce"])
def test_every_policy_loss_adds_plain_cross_entropy(policy, client, service, loss):
    data = batch([list(episodes(policy, [0, 1]))], echo=2)

    def only(*names, **renamed):
        inputs = [datum.loss_fn_inputs for datum in data]
        chosen = [{n: own[n] for n in names} | {new: own[old] for new, old in renamed.items()} for own in inputs]
        return [tinsmith.Datum(datum.model_input, own) for datum, own in zip(data, chosen, strict=True)]

    one, two = (client.create_training_client_from_state(policy.path) for _ in range(2))
    options = {"entropy_coeff": 0.01}
    together = one.forward_backward(data, loss, options, skip_unused_logprobs=True).result().metrics
    acting = two.forward_backward(only("target_tokens", "mask", "logprobs", "advantages"), loss, options).result()
    taught = two.forward_backward(only("target_tokens", weights="cross_entropy_weights"), "cross_entropy").result()
    assert together.pop("cross_entropy:sum") == pytest.approx(taught.metrics["loss:sum"])
    assert together == pytest.approx(
        acting.metrics | {"loss:sum": acting.metrics["loss:sum"] + taught.metrics["loss:sum"]}, abs=1e-5
    )
    gradients = (stored_tensors(service, run.save_state("s").result().path, "gradient") for run in (one, two))
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


def test_an_episode_that_broke_has_no_advantage(policy):
    group = list(episodes(policy, [0, 1, 1]))
    group[0].ending = "crash"
    assert batch([group], echo=0) == [] and len(batch([group], echo=1)) == 3


@pytest.fixture(scope="module")
def primed(embedded):
    """It says a digit or a capital, and stops."""
    renderer, system = Renderer(byte_tokenizer()), {"role": "system", "content": "Reply with only the text."}
    chats = [[system, user(f"{prompt}?"), assistant(reply)] for prompt in "abcd" for reply in "1XQZ"]
    return prime(embedded, [reply for chat in chats for reply in renderer.replies(chat)])


@pytest.fixture
def train(service, primed, serve, tmp_path):
    def train(*flags, env=DIGITS, out="out", fail=False):
        sizes = ["--max-tokens=2", "--max-turns=1", "--batch-size=4", "--eval-tasks=8", "--learning-rate=3e-3"]
        arguments = ["--env", serve(env), "--model", primed, "--out", tmp_path / out, *sizes, *flags, "--json"]
        return tinsmith_command(service, "train", "agent", *arguments, fail=fail)

    return train


def test_it_learns_and_climbs(train, client, tmp_path):
    outcome = train("--steps=6", "--batch-size=12", "--group-size=4", "--max-difficulty=1", "--promote-at=0.5")
    _, first, *_, last = read_rows(tmp_path / "out/metrics.jsonl")
    assert last["success"] > first["success"] + 0.3 and (first["difficulty"], last["difficulty"]) == (0, 1)
    assert sum(share for name, share in last.items() if name.startswith("share/")) == pytest.approx(1)
    assert first["sampler_gap"] < 1e-4 and len(read_rows(tmp_path / "out/trajectories/step-6.jsonl")) == 48
    for name, remainder in [("step-6", 0), ("held-out", 1)]:
        assert {row["task"]["seed"] % 3 for row in read_rows(tmp_path / f"out/trajectories/{name}.jsonl")} == {
            remainder
        }
    [rollout, *_] = client.create_rest_client().list_rollouts(outcome["run_id"]).result()
    assert {role for role, _ in rollout.segments} == {"context", "action", "env_output", "warning"}


def test_a_sweep_shows_what_echo_teaches(train):
    outcomes = train("--steps=6", "--group-size=2", "--learning-rate=1e-2", "--sweep-echo=0", "--sweep-echo=1")
    losses = {name: outcome["metrics"]["eval/env_loss"] for name, outcome in outcomes["runs"].items()}
    assert losses["echo-1.0"] < losses["echo-0.0"] / 2


def test_without_rewards_and_resumed(train, tmp_path):
    flags = ["--no-rewards", "--echo=0.5", "--schedule=constant", "--group-size=2"]
    whole = train(*flags, "--steps=4", out="whole")["metrics"]
    train(*flags, "--steps=2")
    (tmp_path / "skill.md").write_text("Be brief.")
    assert "system prompt's SHA-256" in train(*flags, "--steps=4", "--skill", tmp_path / "skill.md", fail=True)
    assert train(*flags, "--steps=4")["metrics"] | {"seconds": 0} == pytest.approx(whole | {"seconds": 0}, abs=1e-4)
    assert whole["loss"] == pytest.approx(whole["env_loss"] / 2)
    assert whole["eval/env_loss"] < read_rows(tmp_path / "out/metrics.jsonl")[0]["eval/env_loss"]
    assert "nothing would teach" in train("--no-rewards", fail=True)
    assert "difficulty is 2" in train("--max-difficulty=2", out="other", fail=True)


def test_an_environment_that_stays_broken_does_not_use_up_the_steps(train, tmp_path):
    said = train("--steps=5", "--batch-size=1", "--group-size=2", env="tests.sdk.agents.worlds:Dying", fail=True)
    assert "every episode of 3 steps broke" in said and "out of tin" in said
    assert train("--steps=5", "--batch-size=1", "--group-size=2")["steps"] == 5
    assert [line.get("ended/crash") for line in read_rows(tmp_path / "out/metrics.jsonl")] == [None, 2, 2, 0, 0]


def test_an_environment_from_openenv_init(serve, evaluate, service, model, tmp_path, monkeypatch):
    """It has one task, pays by the character, never ends an episode, and has room for one session."""
    from openenv.cli.__main__ import app
    from typer.testing import CliRunner

    monkeypatch.setenv("PATH", "")  # Or it would ask uv to resolve its dependencies.
    made = CliRunner().invoke(app, ["init", "fresh_env", "--output-dir", str(tmp_path)])
    assert made.exit_code == 0, made.output
    monkeypatch.syspath_prepend(tmp_path)
    url = serve(import_module("fresh_env.server.app").app)
    flags = ["--max-turns=1", "--max-tokens=4", "--shared-tasks"]
    before = evaluate(url, model, *flags, "--tasks=2", service=service)["result"]
    assert before["endings"] == {"turns": 2} and before["scores"]["reward"]["mean"] > 0
    sizes = ["--steps=2", "--batch-size=1", "--group-size=4", "--eval-tasks=1", "--echo=0.1", "--json"]
    arguments = ["--env", url, "--model", model, "--out", tmp_path / "out", *flags, *sizes]
    metrics = tinsmith_command(service, "train", "agent", *arguments)["metrics"]
    assert metrics["grad_norm"] > 0 and metrics["ended/turns"] == 4 and metrics["share/env_output"] > 0
