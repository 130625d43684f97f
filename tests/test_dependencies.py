"""An install has every package that it imports: the `server` extra's for the service, and a plain one for the SDK."""

import ast
import json
import os
import subprocess
import sys
import tomllib
from importlib.metadata import distribution, packages_distributions, requires
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.commands import read_rows, tinsmith_command, write_rows

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
FROM_A_GPUS_TORCH = {"triton"}
EXTRAS = PROJECT["optional-dependencies"]
OF_EXTRAS = ["tinsmith._gguf", "tinsmith._merge", "tinsmith.envs.worlds", "tinsmith.protocol.packing"]
OF_EXTRAS += [f"tinsmith.recipes.parts.trackers.{name}" for name in ("mlflow", "tensorboard", "wandb")]
"""The SDK's modules that are imported only once their extra has been found."""
EVERY_MODULE = """
import importlib, pathlib, sys, click
from tinsmith.cli import main

def show_help(command, context):
    command.get_help(context)
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        show_help(own := command.get_command(context, name), click.Context(own, context))

show_help(main, click.Context(main))
print(*{name.partition(".")[0] for name in sys.modules})
for path in (sdk := pathlib.Path(sys.argv[1])).rglob("*.py"):
    name = ".".join(path.relative_to(sdk).with_suffix("").parts).removesuffix(".__init__")
    if not name.startswith(("tinsmith.__main__", *sys.argv[2:])):
        importlib.import_module(name)
"""


def brought_by(texts):
    """The distributions that installing these requirements brings."""
    waiting, seen = list(map(Requirement, texts)), set()
    while waiting:
        if (own := waiting.pop()).name == "tinsmith":
            needs = (Requirement(text) for extra in own.extras for text in EXTRAS[extra])
            waiting += [need for need in needs if not need.marker or need.marker.evaluate()]
            continue
        for extra in {"", *own.extras}:
            if (key := (canonicalize_name(own.name), extra)) not in seen:
                seen.add(key)
                needs = map(Requirement, requires(own.name) or ())
                waiting += [need for need in needs if not need.marker or need.marker.evaluate({"extra": extra})]
    return {name for name, _ in seen}


def imported_at_the_top(path):
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_the_server_extra_brings_all_that_the_service_imports():
    brought, providers = brought_by([*PROJECT["dependencies"], "tinsmith[server]"]), packages_distributions()
    missing = {
        f"{path.relative_to(ROOT)}: {name}"
        for folder in ("service", "store", "worker", "migrations")
        for path in (ROOT / folder).rglob("*.py")
        for name in imported_at_the_top(path)
        if name not in sys.stdlib_module_names | FROM_A_GPUS_TORCH and not name.startswith("tinsmith")
        if not brought & set(map(canonicalize_name, providers.get(name, ())))
    }
    assert not missing


@pytest.mark.parametrize("extra", ["api", "worker", "recipes"])
def test_wherever_a_job_may_run_formulas_can_be_graded(extra):
    assert "math-verify" in brought_by([f"tinsmith[{extra}]"]) - brought_by(PROJECT["dependencies"])


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """Runs a Python that sees only the packages of a plain install."""
    site = tmp_path_factory.mktemp("site")
    for name in {"tinsmith", *brought_by(PROJECT["dependencies"])}:
        installed = distribution(name)
        for top in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
            if not (site / top).exists() and (name != "tinsmith" or top.endswith(".dist-info")):
                (site / top).symlink_to(installed.locate_file(top))
    path = os.pathsep.join(map(str, [site, *(ROOT / name for name in ("sdk", "store", "service", "worker"))]))

    def run(*arguments, code=0, **variables):
        command, variables = [sys.executable, "-SP", *map(str, arguments)], variables | {"PYTHONPATH": path}
        ended = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        assert ended.returncode == code and "Traceback" not in ended.stderr, ended.stderr
        return ended.stderr if code else ended.stdout

    return run


@pytest.mark.slow
def test_a_plain_install_imports_all_of_the_sdk_and_no_large_package_for_help(plain):
    for_help = plain("-c", EVERY_MODULE, ROOT / "sdk", *OF_EXTRAS).split()
    assert "tinsmith_service" in for_help and not {"transformers", "huggingface_hub", "tokenizers"} & set(for_help)
    assert "server extra" in plain("-m", "tinsmith", "serve", "--model=any", code=1)


@pytest.mark.slow
def test_a_plain_install_gives_the_same_rewards_or_names_the_extra(plain, embedded, model, tmp_path):
    rows = [{"prompt": f"What is {number}?", "answer": answer} for number, answer in enumerate([*"123456", "tin", "B"])]
    flags = ["--model", model, "--steps=2", "--max-tokens=24", "--eval-share=0", "--json"]
    command = ["train", "grpo", *flags, "--data", write_rows(tmp_path / "rows.jsonl", rows)]
    service = {"TINSMITH_URL": embedded.url, "TINSMITH_API_KEY": embedded.key}
    assert json.loads(plain("-m", "tinsmith", *command, "--out", tmp_path / "plain", **service))["steps"] == 2
    tinsmith_command(embedded, *command, "--out", tmp_path / "full")
    rewards = [[line["reward"] for line in read_rows(tmp_path / out / "metrics.jsonl")] for out in ("plain", "full")]
    assert rewards[0] == rewards[1] and any(rewards[0])

    write_rows(tmp_path / "rows.jsonl", [*rows, {"prompt": "What is x + x?", "answer": "2x"}])
    said = plain("-m", "tinsmith", *command, "--out", tmp_path / "formulas", code=1, **service)
    assert "rows.jsonl:9" in said and "'.[math]'" in said and not read_rows(tmp_path / "formulas/metrics.jsonl")
