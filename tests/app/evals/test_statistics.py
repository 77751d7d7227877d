from pytest import approx

from callboard._evals.statistics import calibration, pass_power, percentile, wilson


def test_the_interval_matches_published_values():
    # Newcombe (1998), "Two-sided confidence intervals for the single proportion", method 3.
    assert wilson(81, 263) == approx((0.2553, 0.3662), abs=1e-4)
    assert wilson(0, 20) == approx((0, 0.1611), abs=1e-4)
    assert wilson(1, 29) == approx((0.0061, 0.1718), abs=1e-4)
    assert wilson(20, 20) == approx((0.8389, 1), abs=1e-4)


def test_pass_k_is_the_chance_that_k_runs_all_pass():
    assert [pass_power([4, 2, 0], 4, k) for k in (1, 2, 4)] == approx([1 / 2, 7 / 18, 1 / 3])


def test_a_percentile_is_the_nearest_rank():
    assert [percentile(range(20, 0, -1), p) for p in (50, 95)] == [10, 19]
    assert percentile([7], 95) == 7


def test_calibration_weighs_each_bin_by_its_answers():
    fit = calibration([(0.9, True), (1.0, False), (0.95, True), (0.2, False)])

    assert [each.count for each in fit.bins] == [1, 3]
    assert fit.ece == approx(0.2 / 4 + (0.95 - 2 / 3) * 3 / 4)
    assert fit.brier == approx((0.01 + 1 + 0.0025 + 0.04) / 4)
    assert calibration([]) is None
