"""Every option, defined once for the command line, experiment files, Flower and Python."""

import tomllib
from collections.abc import Collection, Mapping
from enum import Flag, auto
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from flower_dsgdam.errors import InputError, format_suggestion

PATH_OPTIONS = ("data", "test", "topology", "init")
CLASS_OPTIONS = ("problem", "algorithm")
"""Options that name a class: a built-in one, `module:name` or `file.py:name`."""
MAX_BATCH_SIZE = 1 << 20


class Scope(Flag):
    """Where an option must have the same value."""

    NONE = 0
    RESUME = auto()
    """Before and after a resume, or the restart of a peer."""
    PEERS = auto()
    """On all peers of a run."""
    ALL = RESUME | PEERS


def to_kebab_case(name: str) -> str:
    return name.replace("_", "-")


def _coerce_to_str(value: object) -> object:
    return str(value) if isinstance(value, Path | int) else value


def _split_names(value: object) -> object:
    names = value.split(",") if isinstance(value, str) else value
    return [str(name).strip() for name in names if name != ""] if isinstance(names, list) else names


def _join_labels(value: object) -> object:
    labels = value if isinstance(value, list | tuple) else [value]
    if all(isinstance(label, str | int | float) for label in labels):
        return ",".join(map(str, labels))
    return value


CoercedStr = Annotated[str, BeforeValidator(_coerce_to_str)]
NameList = Annotated[tuple[str, ...], BeforeValidator(_split_names)]
PositiveInt = Annotated[int, Field(ge=1, le=2**40)]
Seconds = Annotated[float, Field(gt=0, le=1e6)]
BatchSizeOption = Annotated[int, Field(ge=1, le=MAX_BATCH_SIZE)] | Literal["full"]


class StrictModel(BaseModel):
    """A model of user input, with kebab-case keys. It rejects unknown keys."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        alias_generator=to_kebab_case,
        validate_by_name=True,
        allow_inf_nan=False,
    )

    @classmethod
    def validate_options(cls, values: Mapping[str, Any]) -> Self:
        """Raises InputError for the first invalid value."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise format_validation_error(error, known_keys=_list_keys(cls)) from None


def _list_keys(model: type[BaseModel]) -> set[str]:
    schema = model.model_json_schema()
    definitions = [schema, *schema.get("$defs", {}).values()]
    return {key for definition in definitions for key in definition.get("properties", ())}


def format_validation_error(
    error: ValidationError, key: str = "", known_keys: Collection[str] = ()
) -> InputError:
    """The first error, as one sentence. `key` names a value that was validated on its own."""
    details = error.errors()
    first = next((detail for detail in details if detail["type"] == "extra_forbidden"), details[0])
    location = [to_kebab_case(part) for part in first["loc"] if isinstance(part, str)]
    if first["type"] == "extra_forbidden":
        suggestion = format_suggestion(location[-1], known_keys)
        return InputError(f"There is no key '{location[-1]}'; {suggestion}")
    key = key or ".".join(name for name in location if name in known_keys)
    if first["type"] == "missing":
        return InputError(f"The required key '{key}' is missing; add it.")
    # A union reports an error for each of its members.
    constraints = dict.fromkeys(
        detail["msg"]
        .removeprefix("Input should be ")
        .removeprefix("Value error, ")
        .split(", un")[0]
        for detail in details
        if detail["input"] is first["input"] and detail["loc"][:1] == first["loc"][:1]
    )
    return InputError(f"'{key}' must be {' or '.join(constraints)}, got {first['input']!r:.80}.")


class Fault(StrictModel):
    """A worker, or the link between two, that is down from step `at` to step `until` or the end."""

    down: Annotated[NameList, Field(min_length=1, max_length=2)]
    at: Annotated[int, Field(ge=0)]
    until: PositiveInt | None = None


def define_option(default: Any, scope: Scope, description: str) -> Any:
    return Field(default, description=description, json_schema_extra={"scope": scope.value})


class RunConfig(StrictModel):
    """A run's options, as pure data. Other keys are hyperparameters of the method or problem.

    Paths can differ between peers. So can `topology` and `workers`: peers compare the graph.
    """

    data: CoercedStr | None = define_option(
        None,
        Scope.RESUME,
        "A file to partition among the workers, a directory with a file for each, or a built-in "
        "dataset: digits (the default), a9a, a9a.t, w8a, ijcnn1, cifar10, fashion-mnist.",
    )
    test: CoercedStr | None = define_option(
        None, Scope.RESUME, "A test file. Without one, a stratified 20% is held out."
    )
    label: CoercedStr | None = define_option(None, Scope.ALL, "A table's label column.")
    positive: Annotated[str, BeforeValidator(_join_labels)] | None = define_option(
        None, Scope.ALL, "The label of the positive class, or a comma-separated list."
    )
    ignore: NameList = define_option((), Scope.ALL, "A table's columns to drop, comma-separated.")
    partition: Literal["iid", "dirichlet", "label"] = define_option(
        "iid", Scope.ALL, "How one file is partitioned: iid, dirichlet, or label (sorted by label)."
    )
    concentration: Annotated[float, Field(gt=0)] = define_option(
        0.5, Scope.ALL, "The dirichlet partition's parameter. A lower value gives more skew."
    )
    problem: str = define_option(
        "auc",
        Scope.ALL,
        "auc, fair, robust, quadratic, or your own as file.py:name or module:name.",
    )
    model: str | None = define_option(
        None, Scope.ALL, "linear (the default), mlp, cnn or resnet18."
    )
    algorithm: str = define_option(
        "smoothed2-dsgdam",
        Scope.ALL,
        "smoothed2-dsgdam, dsgda, dm-hsgd, dm-gda, dgda-vr, dream, smoothed-sagda, local-sgda, "
        "local-sgda-plus, or your own as file.py:name or module:name.",
    )
    preset: Literal["auto", "paper"] = define_option(
        "auto",
        Scope.ALL,
        "auto standardizes the features and estimates the step size. paper uses the published "
        "hyperparameters.",
    )
    topology: CoercedStr = define_option(
        "ring",
        Scope.RESUME,
        "ring, line, torus, random, complete, star, exponential, or a graph file.",
    )
    workers: PositiveInt | None = define_option(
        None, Scope.RESUME, "The number of workers. By default that of the data or graph, or 10."
    )
    steps: PositiveInt = define_option(2000, Scope.PEERS, "The number of training steps.")
    batch_size: BatchSizeOption = define_option(
        100, Scope.ALL, "Rows per worker and step, or full for the worker's entire shard."
    )
    seed: Annotated[int, Field(ge=0, lt=2**32)] = define_option(
        0, Scope.ALL, "Seeds the split, the batches, the initial model and a random graph."
    )
    eval_every: PositiveInt | None = define_option(
        None, Scope.PEERS, "Steps between evaluations. By default, a twentieth of the run."
    )
    compress: Literal["none", "int8", "int4"] = define_option(
        "none", Scope.ALL, "Quantization of the values that neighbors exchange: none, int8 or int4."
    )
    local_steps: PositiveInt | None = define_option(
        None, Scope.ALL, "Steps per exchange. By default 1, and 10 for Local SGDA."
    )
    device: str = define_option("cpu", Scope.NONE, "cpu, cuda or cuda:N.")
    precision: Literal["float32", "float64", "bfloat16"] = define_option(
        "float32",
        Scope.ALL,
        "float32, float64, or bfloat16 for only the model's forward and backward passes.",
    )
    out: CoercedStr | None = define_option(
        None, Scope.NONE, "The run directory. It must be empty or absent."
    )
    resume: bool = define_option(
        False, Scope.NONE, "Continue the run in --out. --steps can be increased."
    )
    init: CoercedStr | None = define_option(
        None, Scope.RESUME, "Start from the model in this run directory."
    )
    checkpoint_every: Annotated[float, Field(ge=0)] = define_option(
        10.0, Scope.NONE, "The minimum interval between checkpoints, in seconds."
    )
    peer_timeout: Annotated[Seconds, Field(ge=0.5)] = define_option(
        10.0, Scope.PEERS, "Seconds without a heartbeat after which a peer counts as failed."
    )
    start_timeout: Seconds = define_option(
        900.0, Scope.NONE, "Seconds to wait for peers that have not started."
    )
    faults: tuple[Fault, ...] = define_option((), Scope.NONE, "Faults for the simulator to inject.")
    hyperparameters: dict[str, bool | int | float | str] = define_option(
        {}, Scope.ALL, "Hyperparameters of the method and the problem."
    )

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """From flat keys in kebab-case or snake_case. None and the empty string mean unset."""
        values = {
            key.replace("-", "_"): value
            for key, value in options.items()
            if value not in (None, "")
        }
        hyperparameters = {key: values.pop(key) for key in sorted(values) if key not in OPTIONS}
        for key, value in hyperparameters.items():
            if not isinstance(value, int | float | str):
                name = to_kebab_case(key)
                suggestion = format_suggestion(name, map(to_kebab_case, OPTIONS))
                raise InputError(
                    f"There is no option '{name}' that takes {value!r:.40}; {suggestion}"
                )
        return cls.validate_options(values | {"hyperparameters": hyperparameters})

    def to_options(self) -> dict[str, Any]:
        """The flat keys that `from_options` takes, in kebab-case."""
        options = self.model_dump(
            mode="json", by_alias=True, exclude_none=True, exclude={"hyperparameters"}
        )
        options |= {to_kebab_case(key): value for key, value in self.hyperparameters.items()}
        return {key: value for key, value in options.items() if value != []}

    @classmethod
    def get_scope(cls, key: str) -> Scope:
        """The scope of a flat key."""
        field = cls.model_fields.get(key.replace("-", "_"), cls.model_fields["hyperparameters"])
        assert isinstance(field.json_schema_extra, dict)
        return Scope(field.json_schema_extra["scope"])


OPTIONS = tuple(name for name in RunConfig.model_fields if name != "hyperparameters")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror}); check the path.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it in that encoding.") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error


def resolve_paths(options: Mapping[str, Any], base_directory: Path) -> dict[str, Any]:
    """`options`, with each path that exists relative to `base_directory` made absolute."""
    resolved = dict(options)
    for key, value in options.items():
        if key in PATH_OPTIONS and isinstance(value, str | Path) and value:
            path = base_directory / Path(value).expanduser()
            # A directory named `ring` must not shadow the generator of that name.
            if path.is_file() or (key != "topology" and path.exists()):
                resolved[key] = str(path.absolute())
        elif key in CLASS_OPTIONS and isinstance(value, str) and ".py:" in value:
            file, _, name = value.rpartition(":")
            if (base_directory / file).is_file():
                resolved[key] = f"{(base_directory / file).absolute()}:{name}"
    return resolved


def read_options(path: Path) -> dict[str, Any]:
    """An experiment file's options. Its paths are relative to its directory."""
    options = resolve_paths(read_toml(path), path.parent)
    if isinstance(out := options.get("out"), str) and out:
        options["out"] = str(path.parent / Path(out).expanduser())
    return options
