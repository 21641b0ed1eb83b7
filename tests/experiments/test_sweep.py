from pathlib import Path

import pytest

from flower_dsgdam.experiments.sweep import expand_sweep


def expand_first_candidates(options, **overrides):
    _, entries = expand_sweep(options, Path(), overrides)
    return {(entry.panel, entry.label): next(iter(entry.candidates.values())) for entry in entries}


def test_lists_are_swept_and_labeled_by_the_differing_options():
    curves = [{"gamma": [0.1, 1.0], "eta": 0.3}, {"algorithm": "dsgda"}]
    options = {"panel": {"topology": ["ring", "line"]}, "curve": curves}
    assert list(expand_first_candidates(options)) == [
        (f"{graph} graph", label)
        for graph in ("ring", "line")
        for label in ("smoothed2-dsgdam, gamma = 0.1", "smoothed2-dsgdam, gamma = 1", "dsgda")
    ]


def test_precedence_is_overrides_then_curve_then_panel_then_top_level():
    options = {"steps": 1, "eta": 0.1, "gamma-x": 1, "batch-size": 1}
    options |= {"panel": {"eta": 0.2, "gamma": 2}, "curve": {"gamma": 3, "steps": 3}}
    (merged_options,) = expand_first_candidates(options, steps=4).values()
    assert merged_options == {"batch-size": 1, "eta": 0.2, "gamma": 3, "steps": 4}


@pytest.mark.parametrize(
    ("top_level", "curve", "expected"),
    [
        ({}, {"gamma-y": 0, "tune": {"gamma": [1, 2]}}, {"gamma": 1, "gamma-y": 0}),
        ({"tune": {"gamma": [1, 2]}}, {"gamma-y": 0}, {"gamma": 1, "gamma-y": 0}),
        ({"tune": {"gamma": [1, 2]}}, {"tune": {"eta": [0.1]}}, {"gamma": 1, "eta": 0.1}),
        ({"tune": {"gamma": [1, 2]}}, {"gamma": 3}, {"gamma": 3}),
        ({"gamma-y": 0}, {"tune": {"gamma": [1, 2]}}, {"gamma": 1}),
    ],
)
def test_tuned_and_fixed_options_have_the_same_precedence(top_level, curve, expected):
    assert list(expand_first_candidates(top_level | {"curve": curve}).values()) == [expected]
