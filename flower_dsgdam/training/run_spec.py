"""A validated run: its options, and the objects that they resolve to."""

import json
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Any

import networkx as nx
import torch
from torch import Tensor, nn

from flower_dsgdam.algorithms import METHODS
from flower_dsgdam.algorithms.configuration import (
    get_hyperparameter_types,
    get_step_size_keys,
    parse_overrides,
    validate_method_class,
)
from flower_dsgdam.algorithms.method import Method
from flower_dsgdam.config.fingerprint import Fingerprint
from flower_dsgdam.config.options import OPTIONS, RunConfig, resolve_paths, to_kebab_case
from flower_dsgdam.config.registry import get_registered_name, resolve_class
from flower_dsgdam.config.stored_options import OBJECT_OPTIONS, reject_markers
from flower_dsgdam.data import DataConfig, LocalDataset, infer_worker_count, load_dataset
from flower_dsgdam.distributed.backends.in_process import InjectedFault
from flower_dsgdam.errors import InputError, format_suggestion
from flower_dsgdam.metrics.specs import MetricSpec
from flower_dsgdam.models.builtin import MODELS
from flower_dsgdam.problems import PROBLEMS, Problem
from flower_dsgdam.problems.supervised import SupervisedProblem
from flower_dsgdam.topology import GENERATORS, Topology, make_topology
from flower_dsgdam.training import resolved_fields

DATA_OPTIONS = ("label", "positive", "ignore", "partition", "concentration")
"""The options that `DataConfig` takes under the same names."""


@dataclass(frozen=True)
class RunSpec:
    config: RunConfig
    problem: Problem
    method: type[Method[Any]]
    topology: Topology
    data_config: DataConfig | None
    """None if the problem supplies its own data."""
    objects: Mapping[str, str] = field(default_factory=dict)
    """A description of each Python object that `config` cannot reproduce, by option."""
    problem_fields: Mapping[str, str] = field(default_factory=dict)
    """Formatted before any of the problem's code has run, since that may change its values."""
    problem_attributes: Mapping[str, str] = field(default_factory=dict)
    initial_weights: Mapping[str, Tensor] = field(default_factory=dict)
    """A `state_dict` to initialize the model with."""

    @property
    def method_overrides(self) -> dict[str, Any]:
        """The method's hyperparameters that the user set."""
        return parse_overrides(self.method, self.config.hyperparameters)

    @property
    def has_explicit_step_size(self) -> bool:
        """Whether the user or the preset set the step size. If so, it is never halved."""
        return self.config.preset == "paper" or bool(
            get_step_size_keys(self.method, self.method_overrides)
        )

    @property
    def local_steps(self) -> int:
        return self.config.local_steps or self.method.default_local_steps

    @property
    def eval_every(self) -> int:
        return self.config.eval_every or max(1, self.config.steps // 20)

    @property
    def dtype(self) -> torch.dtype:
        return torch.float64 if self.config.precision == "float64" else torch.float32

    @property
    def device(self) -> torch.device:
        """Raises InputError if this host has no such device."""
        name = self.config.device
        device_type, _, index_text = name.partition(":")
        if name == "cpu":
            return torch.device(name)
        if device_type != "cuda" or not (index_text or "0").isdecimal():
            raise InputError(f"device must be cpu, cuda or cuda:N, got '{name}'.")
        if (index := int(index_text or 0)) >= torch.cuda.device_count():
            raise InputError(
                f"The device {name} is not available: PyTorch finds {torch.cuda.device_count()} "
                "CUDA GPUs on this host; set device to cpu."
            )
        return torch.device(device_type, index)

    def compute_fingerprint(self) -> Fingerprint:
        shared_fields = resolved_fields.format_method_fields(self.method, self.method_overrides)
        shared_fields |= self.problem_fields
        graph_digest = compute_graph_digest(self.topology)
        return Fingerprint(
            self.config, graph_digest, self.objects, shared_fields, self.problem_attributes
        )

    def get_handshake_config(self, run_id: str) -> dict[str, str]:
        return self.compute_fingerprint().get_handshake_config(run_id)

    def resolve_faults(self) -> list[InjectedFault]:
        """`config.faults`, with worker indices replaced by names."""
        names, injected_faults = self.topology.names, []
        for fault in self.config.faults:
            down = tuple(
                names[int(worker)] if worker.isdecimal() and int(worker) < len(names) else worker
                for worker in fault.down
            )
            neighbors = self.topology.neighbors(down[0])
            if len(down) == 2 and down[1] not in neighbors:
                raise InputError(f"faults.down must be an edge of the graph, got {'–'.join(down)}.")
            if fault.until is not None and fault.until <= fault.at:
                raise InputError(f"faults.until must be > at ({fault.at}), got {fault.until}.")
            injected_faults.append(InjectedFault(down, fault.at, fault.until))
        return injected_faults

    def load_dataset(self, local_workers: Sequence[str]) -> LocalDataset:
        """Read the data of the workers in this process."""
        names, target = self.topology.names, self.problem.target
        if self.data_config is not None:
            return load_dataset(self.data_config, names, local_workers, target)
        shards: list[Any] = [
            self.problem.data(self.topology.index(name), len(names)) for name in local_workers
        ]
        # These rows define the objective, so they are also the test set.
        return load_dataset(DataConfig(shards, shards), local_workers, local_workers, target)


def compute_digest(*values: object) -> str:
    return sha256(json.dumps(values).encode()).hexdigest()[:16]


def compute_graph_digest(topology: Topology) -> str:
    return compute_digest(topology.to_json())


def resolve_run_spec(
    options: Mapping[str, Any], *, names: Sequence[str] | None = None, data_is_local: bool = False
) -> RunSpec:
    """Validate `options`, in which those of `OBJECT_OPTIONS` can be Python objects.

    `names` are the workers' names. `data_is_local` means that the data belongs to one worker.
    """
    config, objects = _split_options(options)
    method = _resolve_method(objects.get("algorithm"), config)
    problem = _resolve_problem(objects.get("problem"), config)
    _validate_hyperparameters(config, method, problem)
    problem = _apply_overrides(problem, config, objects.get("model", config.model))

    data_config = _resolve_data_config(config, objects, problem, data_is_local)
    inferred_count = (
        infer_worker_count(data_config.data) if data_config and not data_is_local else None
    )
    graph = objects.get("topology", config.topology)
    topology = _resolve_topology(graph, names or config.workers or inferred_count, config, method)
    descriptions = {
        key: description
        for key, value in objects.items()
        if (description := resolved_fields.describe_object(value))
    }
    problem_fields = resolved_fields.format_problem_fields(problem)
    # Options and source code determine the attributes of a problem that a name reproduces.
    is_object = "problem" in descriptions
    attributes = resolved_fields.format_problem_attributes(problem) if is_object else {}
    return RunSpec(
        config, problem, method, topology, data_config, descriptions, problem_fields, attributes
    )


def _split_options(options: Mapping[str, Any]) -> tuple[RunConfig, dict[str, Any]]:
    """The pure data of `options`, and their Python objects."""
    reject_markers(options)
    values = resolve_paths(options, Path())
    objects = {
        key: values.pop(key)
        for key in OBJECT_OPTIONS
        if not isinstance(values.get(key), str | Path | None)
    }
    for key, registry in (("problem", PROBLEMS), ("algorithm", METHODS)):
        if key in objects:
            values[key] = get_registered_name(objects[key], registry)
    return RunConfig.from_options(values), objects


def _resolve_method(method_object: Any, config: RunConfig) -> type[Method[Any]]:
    name = config.algorithm
    method = method_object or resolve_class("algorithm", name, METHODS)
    if not (isinstance(method, type) and issubclass(method, Method)):
        raise InputError(f"algorithm must be a subclass of Method, got {name}.")
    validate_method_class(method)
    if method.uses_global_average and config.compress != "none":
        raise InputError(
            f"compress must be none for {name}, which needs exact averages, got {config.compress}."
        )
    if method.max_workers == 1 and (config.compress != "none" or config.local_steps):
        raise InputError(f"{name} does not communicate; remove compress and local-steps.")
    return method


def _resolve_problem(problem_object: Any, config: RunConfig) -> Problem:
    resolved = problem_object or resolve_class("problem", config.problem, PROBLEMS)
    try:
        problem = resolved if isinstance(resolved, Problem) else resolved()
    except TypeError as error:
        raise InputError(f"Cannot instantiate the problem {config.problem}: {error}.") from error
    if not isinstance(problem, Problem):
        raise InputError(f"problem must be a subclass of Problem, got {config.problem}.")
    specs = problem.metric_specs
    if not isinstance(specs, Sequence) or not all(isinstance(spec, MetricSpec) for spec in specs):
        raise InputError(f"metric_specs must be a tuple or list of MetricSpec, got {specs!r}.")
    return problem


def _validate_hyperparameters(
    config: RunConfig, method: type[Method[Any]], problem: Problem
) -> None:
    types = get_hyperparameter_types(method) | get_hyperparameter_types(type(problem))
    for key in config.hyperparameters.keys() - types.keys():
        builtin_classes = (*METHODS.values(), *PROBLEMS.values())
        if any(key in get_hyperparameter_types(owner) for owner in builtin_classes):
            supported = ", ".join(to_kebab_case(name) for name in types if name[:-2] not in types)
            raise InputError(
                f"Neither {config.algorithm} nor the problem {config.problem} has the "
                f"hyperparameter '{to_kebab_case(key)}'; they have {supported}."
            )
        suggestion = format_suggestion(to_kebab_case(key), map(to_kebab_case, (*OPTIONS, *types)))
        raise InputError(f"There is no option '{to_kebab_case(key)}'; {suggestion}")
    parse_overrides(method, config.hyperparameters)


def _apply_overrides(problem: Problem, config: RunConfig, model: str | nn.Module | None) -> Problem:
    overrides = parse_overrides(type(problem), config.hyperparameters)
    if model is not None:
        if not isinstance(problem, SupervisedProblem):
            raise InputError(f"The problem {config.problem} defines its own model; remove 'model'.")
        if not isinstance(model, nn.Module) and model not in MODELS:
            raise InputError(
                f"There is no model '{model}'; {format_suggestion(str(model), MODELS)}"
            )
        overrides["model"] = model
    # `dataclasses.replace` would fail for a subclass that defines its own `__init__`.
    problem = copy(problem)
    vars(problem).update(overrides)
    if overrides and hasattr(problem, "__post_init__"):
        problem.__post_init__()
    return problem


def _resolve_data_config(
    config: RunConfig, objects: Mapping[str, Any], problem: Problem, is_local: bool
) -> DataConfig | None:
    data, test = objects.get("data", config.data), objects.get("test", config.test)
    options = {key: getattr(config, key) for key in DATA_OPTIONS}
    if type(problem).data is Problem.data:
        data = "digits" if data is None else data
        return DataConfig(data, test, is_local=is_local, seed=config.seed, **options)
    unused = [key for key, value in (("data", data), ("test", test)) if value is not None]
    unused += [
        key for key, value in options.items() if value != RunConfig.model_fields[key].default
    ]
    if unused:
        raise InputError(
            f"The problem {config.problem} supplies its own data; remove '{unused[0]}'."
        )
    return None


def _resolve_topology(
    graph: "str | nx.Graph[Any] | Topology",
    workers: Sequence[str] | int | None,
    config: RunConfig,
    method: type[Method[Any]],
) -> Topology:
    if not isinstance(graph, Topology):
        default_count = (
            method.max_workers if isinstance(graph, str) and graph in GENERATORS else None
        )
        graph = make_topology(graph, workers or default_count, config.seed)
    if method.max_workers and len(graph.names) > method.max_workers:
        raise InputError(
            f"{config.algorithm} runs on at most {method.max_workers} worker, got "
            f"{len(graph.names)}; change algorithm or workers."
        )
    return graph
