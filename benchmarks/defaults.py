"""The steps that the defaults need to reach a target AUC, on the built-in a9a, w8a and ijcnn1."""

from collections.abc import Iterator
from statistics import median
from typing import Any

import torch

from benchmarks.timing import BenchmarkResult, make_speedup_result, print_results
from flower_dsgdam import simulate
from flower_dsgdam.runtime.simulator import build_simulation_trainer
from flower_dsgdam.training.run_spec import resolve_run_spec
from tests.support.centralized_reference import compute_centralized_auc

SPLIT_COUNT, AUC_TOLERANCE = 12, 0.005


def count_steps_to_auc(target_auc: float, **options: Any) -> float:
    records = simulate(eval_every=10, **options).metrics
    return next(
        (record["step"] for record in records if record["test_auc"] >= target_auc), float("inf")
    )


def compute_optimal_auc(**options: Any) -> float:
    spec = resolve_run_spec(options | {"preset": "paper"})  # This preset keeps the raw features.
    shards = build_simulation_trainer(spec).setup().evaluator.local_model.shards
    batches = (
        dataset.get_batch(torch.arange(len(dataset))) for dataset in (shards.train, shards.test)
    )
    return compute_centralized_auc(
        *((inputs.double().numpy(), labels.numpy() == 1) for inputs, labels in batches)
    )


def run_benchmark() -> Iterator[BenchmarkResult]:
    for partition in ("iid", "label"):
        options = {"data": "a9a", "test": "a9a.t", "partition": partition}
        measured, baseline = (
            count_steps_to_auc(0.895, **options),
            count_steps_to_auc(0.895, preset="paper", **options),
        )
        yield make_speedup_result(
            f"a9a, {partition}, to AUC 0.895, against the paper preset",
            measured,
            baseline,
            "steps",
            20,
        )
    for name in ("w8a", "ijcnn1"):
        splits = [{"data": name, "seed": seed} for seed in range(SPLIT_COUNT)]
        steps = [
            count_steps_to_auc(compute_optimal_auc(**split) - AUC_TOLERANCE, steps=500, **split)
            for split in splits
        ]
        label = (
            f"{name} to within {AUC_TOLERANCE} of the centralized optimum, "
            f"the median of {steps}, against 100"
        )
        yield make_speedup_result(label, median(steps), 100, "steps", 1)


if __name__ == "__main__":
    print_results(run_benchmark())
