import pytest

from tests.support.commands import read_rows, tinsmith_command, write_rows
from tinsmith.data.votes import krippendorff_alpha


def vote(rater, choice, a="short", b="much longer", prompt="p", **more):
    return {"prompt": prompt, "response_a": a, "response_b": b, "rater": rater, "choice": choice, **more}


@pytest.fixture
def prefs(tmp_path):
    def prefs(rows, *flags, fail=False):
        arguments = [write_rows(tmp_path / "votes.jsonl", rows), "--out", out := tmp_path / "pairs.jsonl", *flags]
        said = tinsmith_command(None, "data", "prefs", *arguments, fail=fail)
        return said if fail else (said, [(pair["chosen"], pair["rejected"]) for pair in read_rows(out)])

    return prefs


def test_alpha_by_hand():
    # 3 of one value and 5 of another, of which one unit disagrees: 1 - (2 / 8) / (2 * 3 * 5 / (8 * 7)).
    assert krippendorff_alpha(["aa", "ab", "bb", "bb", "a"]) == pytest.approx(8 / 15)
    # Each of the 4 unlike ordered pairs among three raters counts a half: 1 - (2 / 5) / (2 * 2 * 3 / (5 * 4)).
    assert krippendorff_alpha(["aab", "bb"]) == pytest.approx(1 / 3)
    assert krippendorff_alpha(["aa", "bb"]) == 1
    assert krippendorff_alpha(["aa", "b"]) is None


def test_a_majority_decides_in_whatever_order_the_replies_were_shown(prefs):
    rows = [vote("r1", "B"), vote("r2", "a", "much longer", "short"), vote("r3", "a")]
    rows += [vote("r1", "a", prompt="q"), vote("r2", "tie", prompt="q")]
    report, pairs = prefs(rows, "--json")
    assert pairs == [("much longer", "short")]
    assert (report["comparisons"], report["without_majority"], report["longer_wins"]) == (2, 1, 1)
    assert [about["longer_wins"] for about in report["raters"].values()] == [0.5, 1, 0]


def test_calibration_items_grade_the_raters_and_give_no_pairs(prefs):
    rows = [vote(rater, choice, prompt="known", gold="a") for rater, choice in [("r1", "a"), ("r2", "b"), ("r3", "b")]]
    rows += [vote("r1", "a"), vote("r2", "b"), vote("r3", "b")]
    report, pairs = prefs(rows, "--min-accuracy=0.5", "--json")
    assert [(about["accuracy"], about["used"]) for about in report["raters"].values()] == [(1, 1), (0, 0), (0, 0)]
    assert pairs == [("short", "much longer")]


def test_a_key_tells_raters_apart_whatever_their_names(prefs):
    rows = [vote("Sam", "a", rater_key="k1"), vote("sam", "b", rater_key="k2"), vote("sam", "b", rater_key="k3")]
    report, pairs = prefs([*rows, vote("renamed", "tie", prompt="q", rater_key="k1")], "--json")
    assert pairs == [("much longer", "short")]
    assert {name: each["votes"] for name, each in report["raters"].items()} == {"sam": 2, "sam (k2)": 1, "sam (k3)": 1}


def test_rankings_become_pairs(prefs):
    said, pairs = prefs([{"prompt": "p", "responses": ["x", "y", "z"], "ranks": [2, 1, 2], "rater": "r\x1b[2J"}])
    assert sorted(pairs) == [("y", "x"), ("y", "z")]
    assert "\x1b" not in said


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (vote("r1", "b"), ":2: choice contradicts"),
        (vote("r2", "left"), ":2: choice is 'left'"),
        (vote("", "a"), ":2: rater is missing"),
        ({"prompt": "p", "responses": ["x", "y"], "ranks": [1], "rater": "r"}, ":2: ranks is [1]"),
    ],
)
def test_a_bad_vote_is_named(prefs, tmp_path, row, message):
    assert message in prefs([vote("r1", "a"), row], fail=True)
    assert not (tmp_path / "pairs.jsonl").exists()
