"""Reads and validates a fleet file, without access to the devices' data or GPUs."""

import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import networkx as nx

from flower_dsgdam.config.options import CLASS_OPTIONS, read_toml, resolve_paths, to_kebab_case
from flower_dsgdam.deployment.fleet_schema import DeviceEntry, FleetFile
from flower_dsgdam.errors import InputError, format_list, prefix_errors
from flower_dsgdam.runtime.address import CONTROL_ADDRESS, LOOPBACK, PEER_PORT, Address
from flower_dsgdam.runtime.bundle import MANIFESTS, OPERATOR
from flower_dsgdam.runtime.peer_runner import LOCAL_PATH_OPTIONS, get_local_paths
from flower_dsgdam.topology import Topology
from flower_dsgdam.topology.names import check_names
from flower_dsgdam.training.run_spec import resolve_run_spec

log = logging.getLogger(__name__)

SUPERLINK_PORT = 8000
_FLEET_NAME_PATTERN = re.compile(r"[A-Za-z0-9]([A-Za-z0-9-]{0,48}[A-Za-z0-9])?")
_IMAGE_PATTERN = re.compile(r"[a-z0-9][\w./:@-]{0,254}", re.ASCII)


@dataclass(frozen=True)
class HostConfig:
    """A resolved `[[device]]` table."""

    name: str
    address: Address | None
    """The advertised address. None if the host only makes outgoing connections."""
    bind_address: Address
    data_is_local: bool
    options: dict[str, Any]
    """The experiment's options, with this host's overrides."""
    memory_mb: int | None
    image: str
    kubernetes_node: str

    @property
    def paths(self) -> dict[str, str]:
        return get_local_paths(self.options)

    @property
    def is_loopback(self) -> bool:
        return bool(self.address and self.address.is_loopback)

    @property
    def has_gpu(self) -> bool:
        return bool(self.options["device"] != "cpu")


@dataclass(frozen=True)
class Fleet:
    name: str
    run_label: str
    hosts: dict[str, HostConfig]
    topology: Topology
    source_files: dict[str, bytes]
    """The files that define a custom problem or method. Every bundle gets a copy."""
    image: str
    superlink: Address | None


def read_fleet(path: Path) -> Fleet:
    file = FleetFile.validate_options(read_toml(path))
    names = check_names(entry.name for entry in file.devices)
    if reserved_names := sorted({OPERATOR, MANIFESTS} & set(names)):
        raise InputError(
            f"The name '{reserved_names[0]}' is reserved for a directory; rename that device."
        )

    experiment = _resolve_experiment(file, path.parent)
    spec = resolve_run_spec(
        experiment | {"data": file.devices[0].data}, names=names, data_is_local=True
    )
    options = spec.config.to_options()
    for key in ("topology", "workers", "resume", *LOCAL_PATH_OPTIONS):
        options.pop(key, None)
    options |= {key: experiment[key] for key in LOCAL_PATH_OPTIONS if experiment.get(key)}
    source_files: dict[str, bytes] = {}
    for key in CLASS_OPTIONS:
        module, _, attribute = options[key].rpartition(":")
        if module.endswith(".py"):
            file_name, content = Path(module).name, Path(module).read_bytes()
            if source_files.setdefault(file_name, content) != content:
                raise InputError(f"Two different files are both named {file_name}; rename one.")
            options[key] = f"{file_name}:{attribute}"

    hosts = {}
    for name, entry in zip(names, file.devices, strict=True):
        with prefix_errors(f"The device {name}"):
            hosts[name] = _resolve_host(entry, options, file.image, path.parent)
    _check_data(hosts)
    _check_addresses(hosts, spec.topology)
    with prefix_errors("The fleet"):
        image = _resolve_image(file.image, "cpu")
        superlink = _parse_superlink(file.superlink) if file.superlink else None
        if not _FLEET_NAME_PATTERN.fullmatch(file.name):
            raise InputError(
                f"'name' must be valid in a Kubernetes namespace, got {file.name[:60]!r}; use up "
                "to 50 letters, digits and inner hyphens."
            )
    if spec.data_config and not any("data" in host.options for host in hosts.values()):
        log.warning("'data' is not set, so the devices will partition the built-in digits.")
    return Fleet(
        file.name.lower(), file.run_label, hosts, spec.topology, source_files, image, superlink
    )


def _resolve_experiment(file: FleetFile, fleet_directory: Path) -> dict[str, Any]:
    """The experiment's options. `LOCAL_PATH_OPTIONS` are left for each host to resolve."""
    values, base_directory = file.experiment, fleet_directory
    if isinstance(values, str):
        experiment_path = fleet_directory / values
        values, base_directory = read_toml(experiment_path), experiment_path.parent
    values = {to_kebab_case(key): value for key, value in values.items()}
    if unsupported_keys := sorted(values.keys() & {"out", "resume", "faults"}):
        raise InputError(f"A fleet's experiment cannot have '{unsupported_keys[0]}'; remove it.")
    device_count = len(file.devices)
    if (worker_count := values.get("workers", device_count)) != device_count:
        raise InputError(
            f"'workers' must equal the device count {device_count}, got {worker_count!r:.80}; "
            "remove it."
        )
    local_paths = {key: values[key] for key in LOCAL_PATH_OPTIONS if key in values}
    for key, path in local_paths.items():
        if not isinstance(path, str):
            raise InputError(f"'{key}' must be a path in quotes, got {path!r:.80}.")
    options = resolve_paths(values, base_directory) | local_paths
    if isinstance(file.topology, list):
        edges = [(source.lower(), target.lower()) for source, target in file.topology]
        options["topology"] = nx.Graph(edges)
    elif file.topology:
        options |= resolve_paths({"topology": file.topology}, fleet_directory)
    return options


def _resolve_host(
    entry: DeviceEntry,
    shared_options: dict[str, Any],
    default_image: str | None,
    fleet_directory: Path,
) -> HostConfig:
    address, bind_address = None, Address(LOOPBACK, PEER_PORT)
    if entry.advertised_address is not None:
        address = _parse_advertised_address("address", entry.advertised_address, PEER_PORT)
        bind_address = address.to_bind_address()
    if entry.bind_address is not None:
        bind_address = Address.parse(entry.bind_address, bind_address.port)
    overrides = {"data": entry.data, "test": entry.test, "device": entry.torch_device}
    options = shared_options | {key: value for key, value in overrides.items() if value}
    if not re.fullmatch(r"cpu|cuda(:[0-9]+)?", options["device"]):
        raise InputError(f"'device' must be cpu, cuda or cuda:N, got {options['device']!r:.40}.")
    host = HostConfig(
        name=entry.name.lower(),
        address=address,
        bind_address=bind_address,
        data_is_local=bool(entry.data),
        options=options,
        memory_mb=entry.memory_mb,
        image=_resolve_image(entry.image or default_image, options["device"]),
        kubernetes_node=entry.kubernetes_node or entry.name.lower(),
    )
    for key, path in host.paths.items():
        if path.startswith("~") or not path.isprintable():
            raise InputError(
                f"'{key}' must be a path that a service can resolve, got {path!r:.80}; write the "
                "absolute path, without '~' or control characters."
            )
    if host.is_loopback:
        return replace(host, options=options | resolve_paths(host.paths, fleet_directory))
    return host


def _parse_advertised_address(key: str, text: str, default_port: int) -> Address:
    address = Address.parse(text, default_port)
    if address.is_wildcard:
        raise InputError(
            f"'{key}' must not be a wildcard, got {address}; use the address that other hosts "
            "connect to."
        )
    return address


def _parse_superlink(text: str) -> Address:
    address = _parse_advertised_address("superlink", text, SUPERLINK_PORT)
    if address.port == CONTROL_ADDRESS.port:
        raise InputError(
            f"'superlink' must not use port {CONTROL_ADDRESS.port}, which is reserved for flwr, "
            f"got {address}; choose another port."
        )
    return address


def _resolve_image(image: str | None, torch_device: str) -> str:
    if image and not _IMAGE_PATTERN.fullmatch(image):
        raise InputError(f"'image' must be a container image as 'name:tag', got {image[:80]!r}.")
    return image or f"flower-dsgdam:{torch_device.partition(':')[0]}"


def _check_data(hosts: dict[str, HostConfig]) -> None:
    names_without_data = [name for name, host in hosts.items() if not host.data_is_local]
    if 0 < len(names_without_data) < len(hosts):
        raise InputError(
            f"'data' is missing for {format_list(names_without_data)}, but set for the other "
            "devices; set 'data' for every device."
        )
    for name in names_without_data:
        if "data" in hosts[name].paths and not hosts[name].is_loopback:
            raise InputError(
                f"The experiment's 'data' is partitioned among the devices, so {name} would train "
                "on only a fraction of its file; set 'data' under each device instead."
            )


def _check_addresses(hosts: dict[str, HostConfig], topology: Topology) -> None:
    owners: dict[Address, str] = {}
    for name, host in hosts.items():
        if (
            host.address
            and (owner := owners.setdefault(host.address.to_local_address(), name)) != name
        ):
            raise InputError(
                f"{owner} and {name} both have the address {host.address}; "
                "use a different host or port for each."
            )
    for source, target in topology.edges:
        addresses = [hosts[source].address, hosts[target].address]
        if len({address.is_loopback for address in addresses if address}) > 1:
            raise InputError(
                f"{source} has the address {addresses[0]} and its neighbor {target} has "
                f"{addresses[1]}, but a remote host cannot connect to a loopback address; "
                "use a routable one."
            )
        if not any(addresses):
            raise InputError(
                f"{source} and {target} are neighbors, but neither has an 'address'; "
                "set it for one of them, or choose a graph without that edge."
            )
