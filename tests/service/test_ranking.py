"""The playground's Bradley-Terry ratings."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from tinsmith_service.core.sampling.playground.ranking import POINTS, PRIOR_SD, Entrant, Tally, rank


def tally(a, b, won=0, tied=0, lost=0):
    return Tally(Entrant(str(a), 0), Entrant(str(b), 0), won + tied + lost, won + tied / 2, won, tied, lost)


def play(strengths, comparisons, chance, tie_share=0.0):
    """Random pairings, of which the first link all models. Ties leave each side's expected points as they are."""
    size, tallies = len(strengths), []
    for number in range(comparisons):
        a, b = (number, number + 1) if number < size - 1 else chance.choice(size, 2, replace=False)
        expected = expit(strengths[a] - strengths[b])
        tie = 2 * tie_share * min(expected, 1 - expected)
        tallies.append(tally(a, b, *chance.multinomial(1, [expected - tie / 2, tie, 1 - expected - tie / 2])))
    return tallies


def by_name(standings):
    return sorted(standings, key=lambda each: each.entrant)


@pytest.mark.parametrize(("comparisons", "spread"), [(8, 1), (300, 1), (3000, 5)])
def test_the_ratings_are_those_of_logistic_regression(comparisons, spread):
    chance = np.random.default_rng(0)
    tallies = play(chance.normal(0, spread, 6), comparisons, chance, tie_share=0.3)
    gaps = [np.eye(6)[int(each.a.name)] - np.eye(6)[int(each.b.name)] for each in tallies]
    points = np.array([each.points_a for each in tallies])
    oracle = LogisticRegression(C=PRIOR_SD**2, fit_intercept=False, tol=1e-12, max_iter=10_000)
    oracle.fit(gaps * 2, [1] * comparisons + [0] * comparisons, sample_weight=[*points, *(1 - points)])
    [group] = rank(tallies)
    assert [each.rating for each in by_name(group)] == pytest.approx(POINTS * oracle.coef_[0], abs=0.01)
    assert group == sorted(group, key=lambda each: -each.rating)


def test_with_many_votes_two_models_get_the_textbooks_log_odds_and_interval():
    [[better, worse]] = rank([tally("a", "b", won=7500, lost=2500)])
    assert better.rating - worse.rating == pytest.approx(400 * np.log10(3), rel=1e-3)
    assert better.high - better.low == pytest.approx(1.96 * POINTS * np.sqrt(1 / 7500 + 1 / 2500), rel=1e-3)


@pytest.mark.parametrize(
    ("comparisons", "tie_share", "most"), [(6, 0, 1), (30, 0, 0.99), (200, 0, 0.97), (200, 0.4, 0.995)]
)
def test_the_intervals_and_the_ranks_cover_the_truth(comparisons, tie_share, most):
    chance, covered, placed = np.random.default_rng(0), [], []
    for _ in range(200):
        strengths = chance.normal(0, 1, 5)
        [group] = rank(play(strengths, comparisons, chance, tie_share))
        for each, truth in zip(by_name(group), strengths, strict=True):
            covered.append((each.low or -np.inf) <= POINTS * (truth - strengths.mean()) <= (each.high or np.inf))
            placed.append(each.best_rank <= np.sum(strengths >= truth) <= each.worst_rank)
    assert 0.935 <= np.mean(covered) <= most
    assert np.mean(placed) >= 0.95


@pytest.mark.parametrize(("wins", "ranks"), [(1, (1, 2)), (4, (1, 2)), (12, (1, 1)), (10**6, (1, 1))])
def test_a_model_that_never_lost_has_a_rating_but_no_upper_end(wins, ranks):
    [[winner, loser]] = rank([tally("b", "a", won=wins)])
    assert (winner.entrant.name, winner.high, loser.low) == ("b", None, None)
    assert 0 < winner.rating == -loser.rating < np.inf
    assert (winner.best_rank, winner.worst_rank) == ranks


def test_models_that_no_comparison_links_are_ranked_apart_and_none_against_itself():
    pair, chain = [tally("x", "y", tied=1)], [tally("a", "b", 3, 0, 1), tally("c", "b", 0, 1, 2)]
    groups = rank([tally("a", "a", won=9), tally("lone", "lone", won=1), *pair, *chain])
    assert groups == rank(chain) + rank(pair)
    assert [[each.entrant.name for each in group] for group in groups] == [["a", "b", "c"], ["x", "y"]]
    assert groups[0][1][-4:] == (7, 3, 1, 3)
    assert rank([]) == []
