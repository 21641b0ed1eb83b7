"""The training loop of every runtime. It alone assigns the state of a run."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter
from typing import Any

from flower_dsgdam.algorithms.oracle import BatchKey
from flower_dsgdam.data import LocalDataset
from flower_dsgdam.distributed.counters import Counters
from flower_dsgdam.distributed.group import (
    Backend,
    MembershipChangedError,
    NonFiniteError,
    WorkerGroup,
)
from flower_dsgdam.errors import RunError
from flower_dsgdam.storage.checkpoints import CheckpointManager
from flower_dsgdam.storage.run_directory import RunResult
from flower_dsgdam.storage.saved_model import load_warm_start
from flower_dsgdam.storage.summary import FailureKind
from flower_dsgdam.storage.tensor_file import TensorFile
from flower_dsgdam.training.calibration import calibrate, configure_method, select_probe_batch
from flower_dsgdam.training.callbacks import Callback
from flower_dsgdam.training.divergence import (
    CHECK_INTERVAL,
    DivergenceError,
    FatalDivergenceError,
    Stability,
    check_divergence,
)
from flower_dsgdam.training.evaluation import Evaluator, Metrics
from flower_dsgdam.training.executor import StepComponents, StepExecutor
from flower_dsgdam.training.global_state import GlobalState, Progress
from flower_dsgdam.training.local_model import LocalModel, build_oracle
from flower_dsgdam.training.result import (
    build_metrics_record,
    build_summary,
    make_final_result,
)
from flower_dsgdam.training.run_spec import RunSpec
from flower_dsgdam.training.state import TrainingState
from flower_dsgdam.training.sync_point import SyncPoint, SyncReport, compute_norm, run_sync_point
from flower_dsgdam.training.synchronization import RunInputs, synchronize_state

NON_FINITE_INPUT_MESSAGE = (
    "The data or the initial model contains NaN or infinite values; check both."
)


@dataclass(frozen=True)
class Generation:
    """The components that depend on which workers are live."""

    group: WorkerGroup
    executor: StepExecutor
    evaluator: Evaluator
    probe_batch: BatchKey


class Trainer:
    def __init__(
        self,
        spec: RunSpec,
        dataset: LocalDataset,
        backend: Backend,
        callbacks: Sequence[Callback] = (),
        checkpoints: CheckpointManager | None = None,
        initial_state: TensorFile | None = None,
    ) -> None:
        """Writes to `checkpoints`, but restores only `initial_state`."""
        self.spec, self.backend = spec, backend
        self.stop_requested = threading.Event()
        """Once set, this process writes a checkpoint and returns at the next sync point."""
        self._device = spec.device
        warm_start = load_warm_start(Path(spec.config.init)) if spec.config.init else None
        self._inputs = RunInputs(spec, dataset, warm_start)
        self._callbacks, self._checkpoints = callbacks, checkpoints
        self._state: TrainingState | None = None
        """Between two sync points, the executor has the current step."""
        self._diverged = False
        self._model: LocalModel | None = None
        self._generation: Generation | None = None
        self._result: RunResult | None = None
        self._counters = Counters()
        """Of this process. They only increase, across generations too."""
        self._reported_counters, self._interval_start_time = Counters(), 0.0
        self._warnings = list(dataset.warnings)
        """Of this process alone."""
        if initial_state:
            self.load_state_dict(initial_state)

    @property
    def step(self) -> int:
        """Safe to read from another thread."""
        if generation := self._generation:
            return generation.executor.step
        return state.global_state.step if (state := self._state) else 0

    @property
    def global_state(self) -> GlobalState | None:
        """None until the first synchronization."""
        return state.global_state if (state := self._state) else None

    @property
    def reached_target_step(self) -> bool:
        """Whether the last `run` reached its `target_step`."""
        return self._result is not None

    def state_dict(self) -> TensorFile:
        """A checkpoint, valid at a sync point. It may share memory with the running state."""
        assert self._model is not None
        frozen_parameters = self._model.module.get_flat_frozen_parameters()
        return replace(self._get_state(), frozen_parameters=frozen_parameters).to_checkpoint()

    def load_state_dict(self, checkpoint: TensorFile) -> None:
        """Takes the tensors out of `checkpoint`."""
        self._state = TrainingState.from_checkpoint(checkpoint, self._device)
        self._generation, self._diverged = None, False

    def setup(self) -> Generation:
        """The current generation. Starting the first one finds every error in the input."""
        if self._generation is None:
            self._generation = self._start_generation(self.backend.join_group(self.step))
        return self._generation

    def run(self, target_step: int | None = None) -> RunResult:
        """Train to the last step, or pause at `target_step`. Pausing does not change the result."""
        steps = self.spec.config.steps
        target_step, self._result = min(target_step or steps, steps), None
        try:
            while True:
                try:
                    return self._run_generation(target_step)
                except (NonFiniteError, DivergenceError):
                    if self._state is None:
                        return self._make_failed_result(
                            FailureKind.INVALID_INPUT, NON_FINITE_INPUT_MESSAGE
                        )
                    self._diverged = True
                    self.backend.start_new_generation()
                except MembershipChangedError:
                    pass
                if self._result and self.backend.any_peer_finished():
                    return self._result
        except FatalDivergenceError as error:
            return self._make_failed_result(FailureKind.DIVERGED, str(error))
        except RunError as error:
            return self._make_failed_result(FailureKind.ERROR, str(error))

    def validate_input(self) -> None:
        """Raise what `setup` would for invalid input, without allocating the method's state."""
        self._synchronize(self.backend.join_group(self.step))

    def _start_generation(self, group: WorkerGroup) -> Generation:
        components, state = self._synchronize(group), self._get_state()
        executor = StepExecutor(self.spec, components, state.global_state, state.workers)
        self._state = replace(state, workers=executor.state_dict())
        assert self._model is not None
        evaluator = Evaluator(group, self._model, executor.oracle.microbatch_size)
        return Generation(group, executor, evaluator, select_probe_batch(executor.oracle, group))

    def _synchronize(self, group: WorkerGroup) -> StepComponents:
        try:
            sync = synchronize_state(group, self._inputs, self._state, self._model, self._diverged)
        except FatalDivergenceError:
            # A process that exits early would count as failed, and the others would continue.
            self._diverged = True
            group.barrier()
            raise
        model, workers = sync.model, sync.state.workers
        model.module.problem.population = sync.statistics
        if sync.state.frozen_parameters is not None:
            model.module.load_flat_frozen_parameters(sync.state.frozen_parameters)
        self._state = replace(sync.state, frozen_parameters=None)
        self._model, self._diverged = model, False

        oracle = build_oracle(self.spec, model, group, workers.buffers, self._counters)
        if not workers.state_valid:
            global_state = calibrate(self._state.global_state, oracle, group, workers.parameters)
            self._state = replace(self._state, global_state=global_state)
        method = configure_method(self.spec, self._state.global_state, oracle, group)
        return StepComponents(group, oracle, method, self._counters)

    def _run_generation(self, target_step: int) -> RunResult:
        generation, result = self.setup(), None
        try:
            self._interval_start_time = perf_counter()
            progress = self._get_state().global_state.progress
            if progress.last_sync_step < 0 or self.step >= target_step:
                result = self._run_sync_point(generation, target_step)
            while result is None:
                self._run_interval(generation, target_step)
                result = self._run_sync_point(generation, target_step)
            return result
        finally:
            self._generation = None

    def _run_interval(self, generation: Generation, target_step: int) -> None:
        """Take the steps up to the next sync point."""
        group, executor = generation.group, generation.executor

        def should_pause(step: int) -> bool:
            if self.stop_requested.is_set():
                group.request_sync(step, self.spec.local_steps)
            return step == group.requested_sync_step

        def on_step_end(step: int) -> None:
            for callback in self._callbacks:
                callback.on_step_end(step)

        intervals = (CHECK_INTERVAL, self.spec.eval_every)
        count = min(target_step - executor.step, *(n - executor.step % n for n in intervals))
        try:
            executor.run_steps(count, should_pause, on_step_end)
        finally:
            self._state = replace(self._get_state(), workers=executor.state_dict())
            progress = self._state.global_state.progress
            self._update_global_state(progress=replace(progress, step=executor.step))
            self._warnings = list(dict.fromkeys([*self._warnings, *executor.warnings]))

    def _run_sync_point(self, generation: Generation, target_step: int) -> RunResult | None:
        """The result, if this process ends here."""
        # No reference to the whole state, which would keep a replaced rollback model in memory.
        workers, progress = self._get_state().workers, self._get_state().global_state.progress
        step = self.step
        # An interrupted sync point leaves the processes with different global states.
        self._state = replace(self._get_state(), workers=replace(workers, state_valid=False))
        is_stopping = self.stop_requested.is_set()
        point = self._reduce(generation, is_stopping)

        is_ending = step >= target_step or point.report.stop_requested
        metrics: Metrics = {}
        if is_ending or step % self.spec.eval_every == 0:
            metrics = self._evaluate(generation, point)
        is_last_step = step >= self.spec.config.steps
        is_new = step != progress.last_sync_step
        if is_last_step or (step % CHECK_INTERVAL == 0 and is_new):
            self._check_divergence(generation, point, is_last_step)
        result = self._make_final_result(generation, point, metrics) if is_ending else None

        self._update_global_state(progress=Progress(step, last_sync_step=step))
        self._state = replace(self._get_state(), workers=workers)
        generation.group.clear_sync_request(step)
        if result:
            return self._finalize(generation.group, result, step >= target_step, is_stopping)
        if self._checkpoints and step and not point.report.checkpoint_throttled:
            self._checkpoints.maybe_save(self.state_dict)
        return None

    def _reduce(self, generation: Generation, is_stopping: bool) -> SyncPoint:
        oracle, state = generation.executor.oracle, self._get_state()
        counters = self._counters - self._reported_counters
        counters.train_seconds = perf_counter() - self._interval_start_time
        is_throttled = self._checkpoints is not None and self._checkpoints.is_throttled
        report = SyncReport(counters, is_stopping, is_throttled)
        point = run_sync_point(
            generation.group, oracle, generation.probe_batch, state.workers, report
        )
        self._update_global_state(totals=state.global_state.totals + point.report.counters)
        self._reported_counters, self._interval_start_time = copy(self._counters), perf_counter()
        return point

    def _evaluate(self, generation: Generation, point: SyncPoint) -> Metrics:
        metrics = generation.evaluator.evaluate(point.mean_model)
        state, worker_count = self._get_state().global_state, generation.group.worker_count
        record = build_metrics_record(state, worker_count, point.norms, metrics)
        for callback in self._callbacks:
            callback.on_evaluation(dict(record))
        return metrics

    def _check_divergence(
        self, generation: Generation, point: SyncPoint, is_last_step: bool
    ) -> None:
        state, module = self._get_state(), generation.executor.oracle.module
        stability, divergence = check_divergence(
            state.global_state.divergence,
            point.norms,
            self.step,
            rollback_model_norm=compute_norm(state.rollback_model.parameters),
            relaxed=self.spec.has_explicit_step_size or module.is_multilayer,
            is_last_step=is_last_step,
        )
        if stability is Stability.DIVERGED:
            raise DivergenceError
        if stability is Stability.STABLE:
            self._state = replace(state, rollback_model=point.mean_model)
        self._update_global_state(divergence=divergence)

    def _finalize(
        self, group: WorkerGroup, result: RunResult, reached_target: bool, is_stopping: bool
    ) -> RunResult | None:
        """No process returns before all have the result and a checkpoint."""
        if self._checkpoints:
            self._checkpoints.save(self.state_dict)
        if reached_target:
            self._result = result
        with suppress(*[MembershipChangedError] if is_stopping else []):
            group.barrier()
        return result if reached_target or is_stopping else None

    def _make_final_result(
        self, generation: Generation, point: SyncPoint, metrics: Metrics
    ) -> RunResult:
        state = self._get_state()
        exported = generation.evaluator.export(point.mean_model, state.encoding)
        method, warnings = generation.executor.method, self._get_warnings()
        return make_final_result(self.spec, state.global_state, warnings, method, metrics, exported)

    def _make_failed_result(self, failure_kind: FailureKind, reason: str) -> RunResult:
        spec, state = self.spec, self.global_state
        summary = build_summary(spec.config, spec.topology, state, self._get_warnings())
        return RunResult(summary.as_failed(failure_kind, reason))

    def _get_warnings(self) -> list[str]:
        return [*self._warnings, *(self._state.encoding.warnings if self._state else [])]

    def _get_state(self) -> TrainingState:
        assert self._state is not None
        return self._state

    def _update_global_state(self, **changes: Any) -> None:
        state = self._get_state()
        self._state = replace(state, global_state=replace(state.global_state, **changes))
