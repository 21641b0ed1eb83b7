"""Runs all workers in one process."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from flower_dsgdam.distributed.backends.in_process import InProcessBackend
from flower_dsgdam.runtime.lifecycle import open_run
from flower_dsgdam.runtime.resume import check_output_directory, load_run_spec
from flower_dsgdam.signals import handle_stop_signals
from flower_dsgdam.storage.checkpoints import CheckpointManager
from flower_dsgdam.storage.metrics_log import MetricsRecord
from flower_dsgdam.storage.run_directory import RunResult
from flower_dsgdam.storage.tensor_file import TensorFile
from flower_dsgdam.training.callbacks import Callback, MetricsLogCallback
from flower_dsgdam.training.run_spec import RunSpec
from flower_dsgdam.training.trainer import Trainer


@dataclass(frozen=True)
class Result:
    """The summary, metrics and final weights of a run."""

    summary: dict[str, Any]
    """The contents of `summary.json`. Check its `status` first."""
    metrics: list[MetricsRecord]
    """A record for each evaluation."""
    weights: dict[str, Tensor]
    """The averaged model's `state_dict`. Empty if the run failed."""
    dual: dict[str, Tensor]
    """The other variables of the problem: `y`, or `y.…` for a module's weights."""

    @classmethod
    def from_run_result(cls, result: RunResult, metrics: list[MetricsRecord]) -> Self:
        weights, dual = (file.tensors if file else {} for file in (result.model, result.dual))
        return cls(result.summary.to_stored(), metrics, weights, dual)


def simulate(experiment: str | Path | None = None, /, **options: Any) -> Result:
    """Train with all workers in this process.

    The options are those of `dsgdam simulate`, and override those of the `experiment` file. `data`
    and `test` may also be tensors or Datasets, `problem` a `Problem`, `model` a module, `algorithm`
    a subclass of `Method`, and `topology` a networkx graph. Nothing is written without `out`.
    """
    return run_simulation(load_run_spec(experiment, options))


def build_simulation_trainer(
    spec: RunSpec,
    callbacks: Sequence[Callback] = (),
    checkpoints: CheckpointManager | None = None,
    initial_state: TensorFile | None = None,
) -> Trainer:
    backend = InProcessBackend(spec.topology, spec.resolve_faults())
    dataset = spec.load_dataset(backend.local_workers)
    return Trainer(spec, dataset, backend, callbacks, checkpoints, initial_state)


def run_simulation(spec: RunSpec, callbacks: Sequence[Callback] = ()) -> Result:
    config = spec.config
    with open_run(config.out, partial(check_output_directory, spec, "simulate")) as run:
        checkpoints = run.create_checkpoint_manager(config.checkpoint_every)
        initial_state = checkpoints.load_latest() if checkpoints and config.resume else None
        callbacks = [MetricsLogCallback(run.metrics_log), *callbacks]
        trainer = build_simulation_trainer(spec, callbacks, checkpoints, initial_state)
        if run.directory:
            trainer.setup()  # Raises for invalid input before any file is written.
        # Without a directory there is nothing to checkpoint, so Ctrl-C interrupts at once.
        with handle_stop_signals(trainer.stop_requested.set) if run.directory else nullcontext():
            run.write_config(spec.compute_fingerprint(), spec.topology, spec.problem.metric_specs)
            result = trainer.run()
            run.write_result(result)
    return Result.from_run_result(result, run.metrics_log.records)
