"""Numeric keys are graded without math-verify, which is the oracle here."""

import pytest

from tinsmith.recipes.rl import algebra, answers
from tinsmith.recipes.rl.answers import grade, is_formula

SAME = {
    "18": [r"\sqrt{324}", "(18)", "[18]", r"\{18\}", r"9\sqrt{4}", r"\frac{\sqrt{1296}}{2}", r"\sqrt[3]{5832}", "36:2"],
    "1/8": ["2^{-3}", r"\frac{1}{2^3}", "1/2^3", r"(\frac{1}{2})^3", "64^{-1/2}"],
    "-4": ["-2^2", r"-\sqrt{16}", r"\frac{8}{-2}"],
    "6": ["3!", r"\binom{4}{2}"],
    "256": ["2^{2^3}", "(-2)^8"],
    str(3**90): ["3^{90}", "9^{45}"],
}
OTHER = [
    *("2^{90}", r"\sqrt{18}", r"18\pi", "18!", "18/0", "18t", "(18, 19)", "nan", "inf", "", "(", r"\frac{1}", "3^{91}"),
    *("9^{9^{9^9}}", "99999999!", r"\binom{99999999}{9999}", r"\sqrt[0]{2}", r"\sqrt{-324}", "(" * 900, "-" * 900),
]


@pytest.fixture
def without_algebra(monkeypatch):
    monkeypatch.setattr(answers, "equivalent", None)


@pytest.mark.parametrize("key", SAME)
def test_a_constant_matches_only_its_value(key, without_algebra):
    replies = [*OTHER, *(said for forms in SAME.values() for said in forms)]
    assert [said for said in replies if grade(rf"\boxed{{{said}}}", key)] == SAME[key]


@pytest.mark.slow
def test_math_verify_agrees():
    assert [said for key, forms in SAME.items() for said in forms if not algebra.equivalent(said, key)] == []


@pytest.mark.parametrize(
    ("said", "key", "score"),
    [
        (r"\sqrt{2}", "1.414214", 1),
        (r"\sqrt{2}", "1.41", 0),
        (r"\pi", "3.141593", 1),
        (r"\sqrt[3]{-8}", "-2", 1),
        ("3^{90}", str(3**90 + 1), 0),
        ("10^{-9999}", "0", 0),
        ("2(9)", "18", 0),
        (r"\log_2 64", "6", 0),
    ],
)
def test_rounding_and_work_left_undone(said, key, score, without_algebra):
    assert grade(rf"\boxed{{{said}}}", key) == score


def test_only_formulas_reach_math_verify(monkeypatch):
    asked = []
    monkeypatch.setattr(answers, "equivalent", lambda said, key: bool(asked.append(key)))
    plain = ["18", "So 2 + 3 = 5\n#### 1,000", "3/4", "50%", "$5", "4 million", "12 cm", "B", "tin", "1999-01-02", ""]
    for key in [*plain, "2x", r"\sqrt{2}", "(1, 2)", r"It is $\boxed{x^2}$."]:
        asked.clear()
        grade(r"\boxed{y^3}", key)
        assert bool(asked) == is_formula(key) == (key not in plain), key
