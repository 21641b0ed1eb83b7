"""A strategy's options. The server validates them without the nodes' problem and data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flower_dsgdam.algorithms.configuration import get_hyperparameter_types
from flower_dsgdam.algorithms.method import Method
from flower_dsgdam.config.options import RunConfig, to_kebab_case
from flower_dsgdam.data import infer_worker_count
from flower_dsgdam.errors import InputError
from flower_dsgdam.problems import PROBLEMS
from flower_dsgdam.topology import GENERATORS, Topology
from flower_dsgdam.training.run_spec import resolve_run_spec

UNSUPPORTED_OPTIONS = {
    "resume": "start a new run with init or initial_arrays",
    "checkpoint-every": "the model is saved after each round",
    "faults": "inject them with dsgdam simulate",
}
"""The remedy, by option."""
DEFAULT_START_TIMEOUT = 20.0
"""Shorter than for `dsgdam peer`, because one batch of messages starts all nodes together."""


@dataclass(frozen=True)
class ServerSpec:
    """The part of a `RunSpec` that a server can resolve without the nodes' problem and data."""

    config: RunConfig
    method: type[Method[Any]]
    topology: Topology
    objects: Mapping[str, str]
    data_worker_count: int | None
    """The number of workers that the `data` option implies, if any."""


class StrategyOptions:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = {
            to_kebab_case(key): value
            for key, value in options.items()
            if value is not None and value != ""
        }
        for key, remedy in UNSUPPORTED_OPTIONS.items():
            if self._options.pop(key, False) is not False:
                raise InputError(f"The option {key} is not supported under Flower; {remedy}.")
        for key in ("data", "test", "problem", "model"):
            if not isinstance(value := self._options.get(key, ""), str | Path):
                raise InputError(
                    f"{key} must be a name or a path under Flower, got {type(value).__name__}; "
                    "return the object from the load function of make_client_app."
                )
        self.initial_spec = self.resolve_spec()
        """The spec before the number and the names of the nodes are known."""

    def resolve_spec(
        self, worker_count: int | None = None, worker_names: Sequence[str] | None = None
    ) -> ServerSpec:
        options = self._options | ({"workers": worker_count} if worker_count else {})
        # Without `problem`, only the nodes know which problem's hyperparameters are valid.
        problem_keys = {
            to_kebab_case(key)
            for problem_class in PROBLEMS.values()
            for key in get_hyperparameter_types(problem_class)
        }
        deferred_keys = set() if "problem" in options else problem_keys & options.keys()
        deferred_options = {key: options.pop(key) for key in deferred_keys}
        spec = resolve_run_spec(options, names=worker_names)
        hyperparameters = (
            spec.config.hyperparameters | RunConfig.from_options(deferred_options).hyperparameters
        )
        config = spec.config.model_copy(update={"hyperparameters": hyperparameters})
        data_worker_count = infer_worker_count(spec.data_config.data) if spec.data_config else None
        return ServerSpec(config, spec.method, spec.topology, spec.objects, data_worker_count)

    @property
    def required_node_count(self) -> int | None:
        """None if the options allow any number of nodes."""
        spec, topology = self.initial_spec, self._options.get("topology", "ring")
        is_fixed = (
            spec.config.workers
            or not (isinstance(topology, str) and topology.lower() in GENERATORS)
            or spec.data_worker_count
            or spec.method.max_workers
        )
        return len(spec.topology.names) if is_fixed else None

    @property
    def explicit_start_timeout(self) -> float | None:
        """None unless the user set `start-timeout`."""
        return self.initial_spec.config.start_timeout if "start-timeout" in self._options else None
