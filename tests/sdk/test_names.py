"""Commands that take a run's name, and `runs compare`."""

import json
import re

import click
import pytest
from click.testing import CliRunner

import tinsmith
from tinsmith.cli import main
from tinsmith.cli._completion import run_ids, runs_and_sweeps
from tinsmith.runs import compare, find_run, resolve_path

pytestmark = pytest.mark.slow


@pytest.fixture
def command(tenant):
    def command(*arguments, code=0):
        result = CliRunner().invoke(main, arguments, env=tenant.environment, color=True, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.output

    return command


@pytest.fixture
def made(tenant):
    """Makes a run that has logged `held_out` at its last step, and whose client has left unless `ending` is None."""

    def made(name, ending="finished", steps=10, reason="", held_out=(), trainer=None, **record):
        trainer = trainer or tenant.new_run()
        recording = trainer.record(name, **{"planned_steps": 10} | record)
        trainer.log_metrics(
            steps, {"loss": 9} | {f"eval/{name}": value for name, value in dict(held_out).items()}
        ).result()
        if ending:
            recording.end(ending, reason)
            tenant.rest.release_training_run(trainer.model_id).result()
        return trainer

    return made


def table(text):
    headings, *rows = (re.split(r" {2,}", line.strip()) for line in text.splitlines() if "  " in line)
    return [dict(zip(headings, row, strict=True)) for row in rows]


def ids(tenant):
    return {run.training_run_id for run in tenant.rest.list_training_runs().result().training_runs}


def test_list_and_info_show_progress_ending_held_out_metrics_and_settings(command, made):
    settings = {"rate": 0.00012345678, "odd\x1b": "\x1b[2J", "off": False}
    made("a", "failed", 4, "OSError: no disk", {"loss": 1.5, "kl": 2}, settings=settings)
    made("b", None, 5)
    running, failed = table(command("runs", "list"))
    shown = [failed[column] for column in ("NAME", "STEPS", "ENDING", "LEFT", "HELD_OUT", "REASON")]
    assert shown == ["a", "4/10", "failed", "-", "loss 1.5", "OSError: no disk"]
    assert re.fullmatch(r"\d+:\d\d:\d\d", running["LEFT"]) and "step" in running["RATE"]
    info = command("runs", "info", "a")
    for line in r"steps +4/10", r"eval/kl +2 at step 4", r"settings.rate +0.00012345678", r"settings.off +false":
        assert re.search(f"^{line}$", info, re.M)
    assert "\x1b" not in info + command("runs", "compare", "a", "b")
    assert command("runs", "info", "a", "--json")["record"]["settings"] == settings
    assert table(command("runs", "metrics", "a", "--name=loss")) == [{"NAME": "loss", "STEP": "4", "VALUE": "9"}]
    assert command("runs", "operations", "a", "--json")["operations"] == []


def test_a_name_means_the_newest_policy_of_its_series(tenant, command, made):
    first = made("ppo", "interrupted", role="policy", series="s")
    second, critic = (made("ppo", None, role=role, series="s") for role in ("policy", "critic"))
    assert command("runs", "info", "ppo", "--json")["training_run_id"] == second.model_id
    assert critic.model_id in command("runs", "cancel", "ppo", "--stop", code=2)
    command("runs", "release", critic.model_id)
    command("runs", "cancel", "ppo", "--stop")
    assert [find_run(tenant.rest, each.model_id).state for each in (first, second)] == ["released", "cancelled"]
    assert "--all" in command("runs", "delete", "ppo", code=2) and len(ids(tenant)) == 3
    other = made("ppo-2")
    assert len(command("runs", "delete", "ppo", "--all", "--json")["deleted"]) == 3
    assert command("runs", "delete", "ppo-2", "--json") == {"deleted": other.model_id} and not ids(tenant)


def test_unrelated_runs_with_one_name_are_listed_and_left_alone(tenant, command, made, client, model):
    first, second = made("out"), made("out", None)
    for words in ["info"], ["compare"], ["cancel"], ["release"], ["delete"], ["delete", "--all"]:
        said = command("runs", *words, "out", code=2)
        assert first.model_id in said and second.model_id in said
    assert len(ids(tenant)) == 2
    client.create_lora_training_client(model, rank=4, user_metadata={"name": "theirs"})
    for name in "theirs", "", " ", "%":
        assert "no run with the name" in command("runs", "delete", name, code=4)
    assert "similar" in command("runs", "info", "OU", code=4)


def test_a_name_in_the_form_of_an_id_cannot_stand_in_for_that_run(tenant, command, made):
    gone = made("gone").model_id
    command("runs", "delete", gone)
    made(gone)
    command("runs", "delete", gone, code=4)
    assert len(ids(tenant)) == 1


def test_a_path_by_name_reaches_back_through_resumes_but_not_past_a_fresh_start(tenant, made):
    def saved(trainer, *names):
        return [trainer.save_state(name).result().path for name in names]

    name = "sweep/rate=1,rank=4"
    saved(made(name, series="s"), "abandoned")
    early, _ = saved(made(name, series="s"), "early", "twice")
    resumed = tenant.client.create_training_client_from_state_with_optimizer(early)
    [twice] = saved(made(name, trainer=resumed, start_step=5), "twice")
    saved(made(name, series="s", role="critic"), "twice")
    given = f"0.5:tinsmith://{name}/weights/early,{twice},tinsmith://{name}/weights/twice"
    assert resolve_path(tenant.rest, given) == f"0.5:{early},{twice},{twice}"
    with pytest.raises(tinsmith.NotFoundError, match="that run has weights/twice"):
        resolve_path(tenant.rest, f"tinsmith://{name}/weights/abandoned")
    with pytest.raises(tinsmith.BadRequestError, match=twice):
        resolve_path(tenant.rest, f"tinsmith://{name}/weights/twice", exact=True)


def test_completion_offers_names_that_a_shell_takes_as_they_are(tenant, made, monkeypatch):
    for variable, value in tenant.environment.items():
        monkeypatch.setenv(variable, value)
    for name in "a/1", "a/1", "a $(b)":
        made(name, sweep="a")
    context = click.Context(main)
    assert run_ids(context, None, "a") == ["a/1"] and runs_and_sweeps(context, None, "a") == ["a", "a/1"]


def test_a_sweep_shows_what_differs_and_only_a_finished_run_is_best(command, made):
    def member(rate, loss, *ending, **more):
        settings = {"learning_rate": rate, "seed": 0, "adam": {"eps": 1e-8}}
        return made(f"s/{rate}", *ending, held_out={"loss": loss}, sweep="s", settings=settings, series="x", **more)

    member(1e-4, 2.0)
    member(3e-4, 0.1, "interrupted", 5)
    best = member(3e-4, 1.0, start_step=5)
    member(1e-3, 0.5, "failed", 3, "ValueError: x\ny")
    member(3e-3, 0.6, None, 4)
    member(1e-2, 0.7, steps=5).log_metrics(10, {"loss": 1}).result()  # Its last held-out loss was NaN.
    said = command("runs", "compare", "s")
    rows = table(said)
    assert list(rows[0]) == ["NAME", "ID", "LEARNING_RATE", "EVAL/LOSS", "STEP", "ENDING"]
    assert [row["LEARNING_RATE"] for row in rows] == ["0.0003", "0.0001", "0.001", "0.003", "0.01"]
    assert said.splitlines()[6:] == [
        "Not ranked: s/0.001, since it failed: ValueError: x",
        "Not ranked: s/0.003, since it has not finished",
        "Not ranked: s/0.01, since its last eval/loss is from step 5 of 10",
        "Best: s/0.0003, with the lowest eval/loss, 1",
    ]
    assert command("runs", "compare", "s", best.model_id, "--json")["best"] == best.model_id
    assert command("runs", "compare", "s/0.001", "s/0.003").endswith("No run can be named the best.\n")


@pytest.mark.parametrize(
    ("better", "worse", "metric"),
    [
        ({"reward": 2, "kl": 9}, {"reward": 1, "kl": 1}, "reward"),
        ({"reward": 1, "evaluator": 2}, {"reward": 2, "evaluator": 1}, "evaluator"),
        ({"reward": 1, "success": 1}, {"reward": 2, "success": 0}, "success"),
        ({"reward": 2, "success": 0}, {"reward": 1, "success": 0}, "reward"),
        ({"teacher_kl": 1, "loss": 2}, {"teacher_kl": 2, "loss": 1}, "teacher_kl"),
        ({"loss": 1, "accuracy": 0}, {"loss": 2, "accuracy": 1}, "loss"),
        ({"top1_accuracy": 1}, {"top1_accuracy": 0}, "top1_accuracy"),
    ],
)
def test_the_metric_fits_the_method(tenant, made, better, worse, metric):
    made("worse", held_out=worse), made("better", held_out=better)
    found = compare(tenant.rest, ["worse", "better"])
    assert (found.metric, found.best.record.name, found.warnings) == (f"eval/{metric}", "better", [])


def test_a_beta_does_not_win_by_the_scale_of_its_loss(tenant, made):
    made("sharp", held_out={"loss": 0.3, "accuracy": 0.6}, settings={"beta": 1})
    made("right", held_out={"loss": 0.6, "accuracy": 0.9}, settings={"beta": 0.01})
    found = compare(tenant.rest, ["sharp", "right"])
    assert (found.metric, found.best.record.name, found.warnings) == ("eval/accuracy", "right", [])


@pytest.mark.parametrize(
    ("recipe", "metric", "setting", "said"),
    [
        ("distill", "teacher_kl", "replies", "differ in replies"),
        ("grpo", "reward", "length_penalty", "differ in length_penalty"),
        ("rlhf", "reward", "seed", "its own reward model"),
    ],
)
def test_unlike_measures_are_not_ranked_in_silence(tenant, made, recipe, metric, setting, said):
    for value in 0, 1:
        made(f"s/{value}", held_out={metric: value}, settings={setting: value}, recipe=recipe, sweep="s")
    [warning] = compare(tenant.rest, "s").warnings
    assert said in warning


def test_any_metric_can_be_chosen(command, made):
    for name, length in ("short", 1), ("long", 2):
        made(name, held_out={"length": length}).log_metrics(10, {"val_loss": -length}).result()
    both = "runs", "compare", "short", "long"
    assert "No run can be named" in command(*both)
    assert "--highest or --lowest" in command(*both, "--by=length", code=2)
    assert "Best: short" in command(*both, "--by=length", "--lowest")
    assert "Best: long" in command(*both, "--by=eval/length", "--highest")
    assert "Best: long" in command(*both, "--by=val_loss")
    assert "eval/length" in command(*both, "--by=lenght", code=4)


def test_a_comparison_warns_of_what_makes_it_doubtful(tenant, made, model):
    common = {"held_out": {"loss": 1}, "recipe": "dpo"}
    made("a", settings={"beta": 0.1}, data_fingerprint="1", held_out_fingerprint="1", **common)
    made("b", reason="bored", settings={"beta": 0.2}, data_fingerprint="2", held_out_fingerprint="1", **common)
    plain = tenant.client.create_lora_training_client(model, rank=4, user_metadata={"name": "c", "recipe": "dpo"})
    plain.log_metrics(1, {"eval/loss": 2}).result()
    tenant.rest.release_training_run(plain.model_id).result()
    assert compare(tenant.rest, ["c", "b", "a"]).warnings == [
        "the runs' data differ: a | b | c (not recorded)",
        "the runs' held-out sets differ, so their metrics do not measure the same: a, b | c (not recorded)",
        "the runs differ in beta, which changes what eval/loss measures",
        "b stopped after step 10: bored",
        "c did not record how it ended",
        "a ties with b",
    ]


def test_other_commands_take_names_too(tenant, command, made):
    path = (trainer := made("first")).save_state("a").result().path
    named = "tinsmith://first/weights/a"
    assert [row["PATH"] for row in table(command("checkpoint", "list", "--run=first"))] == [path]
    assert command("checkpoint", "info", named, "--json")["record"]["name"] == "first"
    [drawn] = command("sample", "Tin", "--plain", "--max-tokens=1", f"--model={named}", "--json")
    assert drawn["weight_version"].startswith(trainer.model_id)
    resumed = tenant.client.create_training_client_from_state_with_optimizer(path)
    again = made("first", trainer=resumed, start_step=1).save_state("a").result().path
    assert again in command("checkpoint", "delete", named, code=2)
    command("checkpoint", "delete", again)
    assert command("checkpoint", "delete", named, "--json") == {"deleted": path}
