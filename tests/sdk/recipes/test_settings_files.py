"""Settings from a TOML file, and the values of `--sweep`. None of it needs a service."""

import re
from pathlib import Path

import click
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import tinsmith
from tinsmith.cli import main
from tinsmith.cli._grid import grid_of_flags
from tinsmith.cli.options import command_for
from tinsmith.flags import flags_of
from tinsmith.recipes import sweep
from tinsmith.recipes.agents.train import AgentConfig
from tinsmith.recipes.distill import DistillConfig
from tinsmith.recipes.grpo import GrpoConfig
from tinsmith.recipes.parts.public import public_settings

NEEDED = 'model = "m"\ndata = "rows.jsonl"\nout = "runs/a"\n'


@pytest.fixture
def parse(tmp_path):
    """The settings and the grid that `train grpo` would get."""

    def parse(*flags, file=NEEDED):
        (path := tmp_path / "settings.toml").write_bytes(file.encode() if isinstance(file, str) else file)
        found = []
        command = command_for(GrpoConfig, "grpo", "", lambda config, grid: found.extend([config, grid]), sweeps=True)
        command.main([*flags, "--config", str(path)], standalone_mode=False)
        return found

    return parse


def test_a_file_gives_what_flags_give(parse):
    file = 'learning-rate = 1\nbatch_size = 3\nchat-template = false\nreward = ["a.py:f", "length"]\nvariant = "dapo"'
    flags = "--learning-rate=1 --batch-size=3 --no-chat-template --reward=a.py:f --reward=length --variant=dapo"
    flags += " --model=m --data=rows.jsonl --out=runs/a"
    assert repr(parse(file=NEEDED + file)) == repr(parse(*flags.split(), file=""))


def test_flags_override_the_file(parse):
    file = NEEDED + 'rank = 2\nreward = ["a", "b"]\nseed = 5\n[sweep]\nlearning-rate = [1, 2]\nepochs = [1, 2]'
    config, grid = parse("--reward=c", "--learning-rate=3", "--sweep=rank=4,8", file=file)
    assert (config.reward, config.learning_rate, config.seed) == (("c",), 3, 5)
    assert grid == {"epochs": [1, 2], "rank": [4, 8]}
    assert parse("--sweep=epochs=3", file=file)[1] == {"learning_rate": [1, 2], "epochs": [3]}


def test_a_file_from_windows(parse):
    file = "\ufeffmodel = 'm'\r\ndata = 'C:\\temp\\new.jsonl'\r\nout = '~/runs'\r\n"
    config, _ = parse(file=file)
    assert (config.data, config.out) == (("C:\\temp\\new.jsonl",), Path.home() / "runs")


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("learningrate = 1", "no setting 'learningrate'; did you mean learning-rate?"),
        ("[training]\nrank = 1", "no setting 'training'"),
        ("rank = 2.5", "rank is 2.5; it must be a whole number"),
        ("rank = true", "it must be a whole number"),
        ('learning-rate = "1e-4"', "it must be a number"),
        ("learning-rate = [1, 2]", "it must be a number"),
        ('chat-template = "no"', "it must be true or false"),
        ("reward = [1]", "it must be text in quotes"),
        ('schedule = "fast"', "schedule cannot be 'fast'"),
        ("batch-size = 1\nbatch_size = 2", "given twice"),
        ('eval-data = "data\\test.jsonl"', "single quotes"),
        ('eval-data = "C:\\Users\\me.jsonl"', "single quotes"),
        ("sweep = 1", "sweep must be a table"),
        ("[sweep]\nrank = 4", "give a list of values"),
        ("[sweep]\nrank = [1.5]", "it must be a whole number"),
    ],
)
def test_a_bad_file(parse, line, complaint):
    with pytest.raises(tinsmith.BadRequestError, match=rf"settings\.toml.*{re.escape(complaint)}"):
        parse(file=NEEDED + line)


def test_a_file_that_is_not_utf_8(parse):
    with pytest.raises(tinsmith.BadRequestError, match="not in UTF-8"):
        parse(file=NEEDED.encode("utf-16"))


def test_every_command_of_settings_takes_a_file(tmp_path):
    (tmp_path / "bad.toml").write_text("nonsense = 1")
    trains = [["train", name] for name in main.commands["train"].commands]
    for command in [*trains, ["eval"], ["optimize"], ["env", "serve"], ["data", "check"], ["data", "judge"]]:
        result = CliRunner().invoke(main, [*command, "--config", str(tmp_path / "bad.toml")])
        assert (result.exit_code, "no setting 'nonsense'" in result.stderr) == (2, True), command


@pytest.mark.parametrize(
    ("flags", "grid"),
    [
        (["learning-rate=1e-4, 3e-4", "learning_rate=1"], {"learning_rate": [1e-4, 3e-4, 1]}),
        (["chat-template=true,false", "max-kl=none,2"], {"chat_template": [True, False], "max_kl": [None, 2]}),
        (["length-normalization=none,divide"], {"length_normalization": ["none", "divide"]}),
        (["model=org/a,/models/b"], {"model": ["org/a", "/models/b"]}),
        (['judge-question=["Is it kind, or not?", "Short?"]'], {"judge_question": ["Is it kind, or not?", "Short?"]}),
        (["template-option=a=1,none"], {"template_option": [("a=1",), ()]}),
        (['reward=[["a", "b"], "c,d"]'], {"reward": [("a", "b"), ("c,d",)]}),
        (["data=C:\\a.csv,b.csv"], {"data": [("C:\\a.csv",), ("b.csv",)]}),
    ],
)
def test_the_values_of_a_sweep(parse, flags, grid):
    assert parse(*(f"--sweep={flag}" for flag in flags))[1] == grid


def test_a_required_setting_may_be_swept(parse):
    assert parse("--sweep=model=a,b", "--out=o", file="[sweep]\ndata = ['x', 'y']")[1].keys() == {"model", "data"}
    with pytest.raises(click.MissingParameter):
        parse("--sweep=model=a,b", "--out=o", file="")


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--sweep=rank"], "write NAME=VALUES"),
        (["--sweep=rank=1,"], "an empty value"),
        (["--sweep=rank=1,x"], "rank cannot be 'x'"),
        (["--sweep=ranks=1"], "did you mean rank?"),
        (["--sweep=reward=[a,b]"], "no TOML array"),
        (["--sweep=rank=1,2", "--rank=3"], "--rank is also swept"),
    ],
)
def test_a_bad_sweep(parse, flags, complaint):
    with pytest.raises(tinsmith.BadRequestError, match=re.escape(complaint)):
        parse(*flags)


def test_sweep_echo_is_short_for_a_sweep(monkeypatch):
    grids, flags = [], ["train", "agent", "--model=m", "--env=http://127.0.0.1:9", "--out=o", "--sweep-echo=0.5"]
    monkeypatch.setattr("tinsmith.cli._agents.run_recipe", lambda *given: grids.append(given[-2]))
    assert CliRunner().invoke(main, [*flags, "--sweep-echo=1", "--no-rewards"]).exit_code == 0
    assert grids == [{"echo": [0.5, 1]}]
    assert "--echo is also swept" in CliRunner().invoke(main, [*flags, "--echo=1"]).stderr


CONFIG = GrpoConfig(model="m", data="rows.jsonl", out="runs")


def test_a_runs_folder_depends_only_on_its_own_values():
    few = sweep.members(CONFIG, {"learning_rate": [1, 3e-4, 0.0003], "rank": [4]})
    assert list(few) == ["rank-4_learning-rate-1.0", "rank-4_learning-rate-0.0003"]
    more = sweep.members(CONFIG, {"rank": [8, 4], "learning_rate": [3e-4, 1.0, 2.0]})
    assert len(more) == 6 and all(more[name] == few[name] for name in few)
    assert list(sweep.members(CONFIG, {"data": {"small": [{"text": "a"}]}})) == ["data-small"]


@given(st.lists(st.text(max_size=300) | st.sampled_from(["a/b", "a:b", "A-b", "a-b", "..", "b."]), min_size=1))
def test_folders_are_safe_and_distinct_on_any_system(values):
    names = list(sweep.members(CONFIG, {"judge_question": values}))
    assert len(names) == len(set(values))
    assert all(re.fullmatch(r"[a-z][a-z0-9.+_-]{0,98}[a-z0-9+]", name) for name in names)


@pytest.mark.parametrize(
    ("grid", "complaint"),
    [
        ({"out": ["a"]}, "no setting that can be swept"),
        ({"rank": [4, 1000]}, "rank is 1000"),
        ({"model": "ab"}, "must be a list"),
        ({"rank": []}, "no values"),
        ({"reward": [lambda: 0, lambda: 1]}, "give a dict"),
        ({"seed": range(40), "rank": range(1, 40)}, "more than 1000 runs"),
    ],
)
def test_a_bad_grid(grid, complaint):
    with pytest.raises(tinsmith.BadRequestError, match=complaint):
        sweep.members(CONFIG, grid)


def test_recorded_settings_hold_no_secret_and_no_row():
    judge = "0.5:judge:https://me:hunter2@host/v1?key=hunter2#big"
    command = "env MY_API_KEY=hunter2 node agent.js --token hunter2 --max-tokens 5"
    config = AgentConfig(model="m", out="o", agent=command, reward=[judge], data=[{"prompt": "hunter2"}])
    settings = public_settings(config)
    assert "hunter2" not in str(settings) and "out" not in settings
    assert (settings["reward"], settings["data"]) == (["0.5:judge:https://host/v1#big"], "in memory")
    assert settings["agent"].endswith("--token *** --max-tokens 5")
    assert "hunter2" not in str(list(sweep.members(config, {"reward": [judge]})))


def test_none_leaves_out_a_text_and_is_not_told_to_the_teacher():
    flags = {flag.name: flag for flag in flags_of(DistillConfig)}
    config = DistillConfig(model="m", data="rows.jsonl", out="out")
    runs = sweep.members(config, grid_of_flags(["hint=none,rhyme"], flags))
    assert {name: own.hint for name, own in runs.items()} == {"hint-none": "", "hint-rhyme": "rhyme"}
