"""What a run's model wrote."""

import re

import tinsmith
from tests.support.pages import in_both_modes


@in_both_modes
def test_rollouts_are_paged_in_whole_groups(visitor, team):
    trainer, browser = team.new_run("groups"), visitor(team.key)
    interleaved = [tinsmith.Rollout([("action", "?")], n >= 72, group=str(n % 8)) for n in range(80)]
    unnamed = [tinsmith.Rollout([("context", prompt), ("action", "?")], n) for n, prompt in enumerate("abac")]
    for step, rollouts in enumerate([interleaved, unnamed]):
        trainer.log_rollouts(step, rollouts).result()

    def shown(**query):
        page = browser.get(f"/runs/{trainer.model_id}/rollouts", params=query).text
        return re.findall(r"mean reward ([\d.]+)", page), page.count("<article")

    assert [shown(step=0), shown(step=0, offset=6), shown()] == [(["0.1"] * 6, 60), (["0.1"] * 2, 20), (["1"], 4)]
    trainer.log_rollouts(1, [tinsmith.Rollout([("context", "b"), ("action", "!")], 5)]).result()
    assert (shown(), shown(step=2)) == ((["1", "3"], 5), ([], 0)), "a step that has grown is grouped anew"
