"""`tinsmith demo`, from a folder outside the checkout, and its task."""

import re
import subprocess
import sys

import pytest

from tinsmith.recipes.demo.task import Problem, problems


def demo(folder, *options):
    return subprocess.check_output([sys.executable, "-m", "tinsmith", "demo", *options], cwd=folder, text=True)


@pytest.mark.timeout(600)
@pytest.mark.slow
def test_the_demo_learns(tmp_path):
    before, after = map(int, re.search(r"(\d+)% before, (\d+)% after", output := demo(tmp_path)).groups())
    assert before < 50
    assert after >= 90
    assert re.search(r"sampler_gap.* was (\S+)", output)[1] == "0"


@pytest.mark.slow
def test_the_demo_runs_to_its_end_on_another_model(model, tmp_path):
    output = demo(tmp_path, f"--model={model}", "--steps=2")
    assert re.findall(r"^ +(\d+)  \d\.\d\d ", output, re.MULTILINE) == ["1", "2"]
    assert ": 0% before, 0% after" in output


def test_held_out_problems_share_no_order_number_or_wording_with_training():
    seen, unseen = problems(2000, 0), problems(2000, 0, held_out=True)
    assert not {problem.order for problem in seen} & {problem.order for problem in unseen}
    assert not {re.sub(r"\d", "", p.message) for p in seen} & {re.sub(r"\d", "", p.message) for p in unseen}


def test_only_the_bare_number_and_an_ended_turn_get_the_full_reward():
    problem = Problem("", "12345")
    replies = [("12345", True), ("12345", False), ("It is 12345.", True), ("123456", True), ("", True)]
    assert [problem.reward(*reply) for reply in replies] == pytest.approx([1, 0.8, 0.65, 0, 0])
    assert [problem.is_correct(*reply) for reply in replies] == [True, False, False, False, False]
