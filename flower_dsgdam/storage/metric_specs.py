"""`metric_specs.json`: the metrics that the run's problem declares. It does not import torch."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from flower_dsgdam.metrics.specs import MetricDirection, MetricScale, MetricSpec
from flower_dsgdam.schema import Schema, stored_as
from flower_dsgdam.storage.json_files import read_json, write_json

METRIC_SPECS_FILE = "metric_specs.json"


class _MetricSpecSchema(Schema):
    name: str = stored_as("name")
    direction: MetricDirection = stored_as("direction")
    scale: MetricScale = stored_as("scale")


class _MetricSpecsSchema(Schema):
    format_version: Literal[1] = stored_as("format")
    specs: list[_MetricSpecSchema] = stored_as("metrics")


def write_metric_specs(run_directory: Path, specs: Iterable[MetricSpec]) -> None:
    entries = [
        _MetricSpecSchema(name=spec.name, direction=spec.direction, scale=spec.scale)
        for spec in specs
    ]
    stored = _MetricSpecsSchema(format_version=1, specs=entries)
    write_json(run_directory / METRIC_SPECS_FILE, stored.to_stored())


def read_metric_specs(run_directory: Path) -> list[MetricSpec]:
    """Empty if there is no file, as in a run of release 0.1.0."""
    path = run_directory / METRIC_SPECS_FILE
    entries = _MetricSpecsSchema.parse(read_json(path), path).specs if path.exists() else []
    return [MetricSpec(entry.name, entry.direction, entry.scale) for entry in entries]
