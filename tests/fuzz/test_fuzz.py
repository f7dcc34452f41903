"""A quick, seeded part of the campaigns."""

import pytest
from campaign import EXPECTED, run_cases
from seeds import build_seeds

import mnnjax


def test_the_seeds_are_valid():
    for data, feeds in build_seeds():
        model = mnnjax.load(data)
        assert model.infer({"x": feeds["x"].shape}).specs


@pytest.mark.parametrize(("stage", "count"), [("load", 2000), ("run", 60)])
def test_a_mutated_file_gives_a_result_or_our_error(stage, count):
    found = dict(run_cases(stage, range(count)))
    assert {number: outcome for number, outcome in found.items() if outcome not in EXPECTED} == {}
    assert {"passed", f"rejected at {stage}"} <= set(found.values())
