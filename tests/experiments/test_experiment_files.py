"""The comparison files in `experiments/`, with small synthetic data instead of real datasets."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from flower_dsgdam.config.options import read_toml
from flower_dsgdam.data.formats.builtin_datasets import IMAGE_DATASETS, LIBSVM_DATASETS
from flower_dsgdam.experiments.comparison import compare, validate_sweep
from flower_dsgdam.experiments.sweep import expand_sweep
from flower_dsgdam.training.run_spec import resolve_run_spec

EXPERIMENTS = Path(__file__).parents[2] / "experiments"
CURVE_COUNTS = {
    "condition-number": 10,
    "defaults": 9,
    "equal-steps": 15,
    "fair-cnn": 16,
    "figure-1": 15,
    "figure-2": 15,
    "figure-3": 16,
    "figure-4": 15,
    "figure-5": 8,
    "figure-6": 8,
    "headline": 6,
    "local-sgda": 18,
    "robust": 10,
    "tuned-steps": 18,
}


def expand_experiment(name):
    return expand_sweep(read_toml(EXPERIMENTS / f"{name}.toml"), EXPERIMENTS, {})


def replace_datasets(options, images):
    """Replace only valid names of downloaded datasets, so that a misspelled name still fails."""
    if options.get("data") in IMAGE_DATASETS:
        return options | {"data": images, "model": "mlp", "batch-size": 2}
    features = torch.randn(200, 4, generator=torch.Generator().manual_seed(0))
    dataset = features, (features[:, 0] > 0).long()
    return options | {
        key: dataset for key in ("data", "test") if options.get(key) in LIBSVM_DATASETS
    }


def test_every_experiment_file_is_tested():
    assert {path.stem for path in EXPERIMENTS.glob("*.toml")} == CURVE_COUNTS.keys()


@pytest.mark.parametrize(("name", "curve_count"), CURVE_COUNTS.items())
def test_every_curve_resolves_and_passes_validation(images, name, curve_count):
    config, entries = expand_experiment(name)
    assert len(entries) == curve_count
    small_entries = []
    for entry in entries:
        candidates = {}
        for label, options in entry.candidates.items():
            resolve_run_spec(options)
            candidates[label] = replace_datasets(options, images)
        small_entries.append(replace(entry, candidates=candidates))
    validate_sweep(config, small_entries)


@pytest.mark.parametrize("name", ["figure-4", "figure-5", "fair-cnn", "robust"])
def test_every_neural_network_curve_completes_one_step(images, name):
    overrides = {"data": images, "model": "cnn", "batch_size": 2} if name != "robust" else {}
    comparison = compare(EXPERIMENTS / f"{name}.toml", steps=1, seeds=1, **overrides)
    runs = [run for panel in comparison.runs.values() for (run,) in panel.values()]
    assert [run.summary["status"] for run in runs] == ["complete"] * CURVE_COUNTS[name]
