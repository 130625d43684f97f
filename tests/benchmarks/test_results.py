import pytest

from benchmarks.measure import BenchmarkError, Measurement
from benchmarks.report import tables
from benchmarks.results import Figure, Result, Target


@pytest.mark.parametrize(
    ("relation", "verdicts"),
    [
        ("at least", ["missed", "met", "met"]),
        ("at most", ["met", "met", "missed"]),
        ("under", ["met", "missed", "missed"]),
    ],
)
def test_verdicts(relation, verdicts):
    def verdict(value):
        return Target("", value, relation, 5, "x").verdict

    assert [verdict(value) for value in (4.999, 5, 5.001)] == verdicts
    assert verdict(float("nan")) == "missed"
    assert verdict(None) == "not checked"


def test_tables_give_medians_floors_and_verdicts():
    figures = [
        Figure("Step", [30, 10.5, 12.25], "s", 2_500_000_000, 8e11),
        Figure("Rate", [250.4], "tokens/s", None, 2e8),
    ]
    targets = [Target("Speed", 4.5, "at least", 5, "x"), Target("Memory", None, "at most", 50, "%")]
    lines = tables({"work": Result("", {}, figures, targets)}, matrix_rate=1e11).splitlines()
    rows = [[cell.strip() for cell in line.split("|")[2:-1]] for line in lines if line.startswith("| work")]
    assert rows == [
        ["Step", "12.2 s", "30, 10.5, 12.2", "8 s", "2.50 GB"],
        ["Rate", "250 tokens/s", "", "500 tokens/s", ""],
        ["Speed", "4.50x", "at least 5x", "missed"],
        ["Memory", "", "at most 50%", "not checked"],
    ]


@pytest.mark.parametrize("done", [[8, 7], [8], [8, 9]])
def test_a_side_that_did_other_work_is_refused(done):
    with pytest.raises(BenchmarkError, match="tokens"):
        Measurement(repeats=[{"tokens": count} for count in done]).require("tokens", [8, 8])
