"""Docker Compose: one service per device. Each host starts only its own."""

from typing import Any

from flower_dsgdam.deployment.fleet_file import Fleet, HostConfig
from flower_dsgdam.deployment.manifests import service

Service = dict[str, Any]


def render_peers(fleet: Fleet) -> str:
    services = {}
    for name, host in fleet.hosts.items():
        services[name] = build_host_container(host, service.build_command(host))
        services[name]["healthcheck"] = {
            "test": ["CMD", *service.build_probe(host)],
            "interval": f"{service.PROBE_INTERVAL}s",
            "timeout": f"{service.PROBE_TIMEOUT}s",
            "start_period": f"{service.START_TIMEOUT}s",
        }
    return render_project(f"dsgdam-{fleet.name}", services)


def render_project(name: str, services: dict[str, Service]) -> str:
    """Adds a writable state volume to each service."""
    for key, definition in services.items():
        definition["volumes"].append(
            {"type": "volume", "source": f"state-{key}", "target": str(service.STATE_DIRECTORY)}
        )
    # Compose 1, which Debian 12 ships, rejects a top-level `name`.
    volumes = {f"state-{key}": {"name": f"{name}-{key}"} for key in services}
    return service.render_yaml({"services": services, "volumes": volumes})


def build_host_container(host: HostConfig, command: list[str]) -> Service:
    """A container with access to the host's bundle, data and GPU."""
    mounts = {f"../{host.name}": str(service.BUNDLES_DIRECTORY / host.name)}
    mounts |= {path: path for path in service.get_external_paths(host)}
    container = build_container(host.image, command, mounts)
    if host.memory_mb:
        container["mem_limit"] = f"{host.memory_mb}m"
    if host.has_gpu:
        container["runtime"] = "nvidia"
        container["environment"] = {"NVIDIA_VISIBLE_DEVICES": "all"}
    return container


def build_container(image: str, command: list[str], mounts: dict[str, str]) -> Service:
    return {
        "image": image,
        "command": command,
        # A bundle's key is readable only by its owner.
        "user": f"${{DSGDAM_UID:-{service.USER_ID}}}:${{DSGDAM_GID:-{service.USER_ID}}}",
        # The fleet file's addresses and the host's firewall rules then apply unchanged.
        "network_mode": "host",
        "restart": "unless-stopped",
        "init": True,
        "stop_grace_period": f"{service.STOP_TIMEOUT}s",
        "read_only": True,
        "tmpfs": ["/tmp"],
        "cap_drop": ["ALL"],
        "security_opt": ["no-new-privileges:true"],
        "volumes": [
            {
                "type": "bind",
                "source": source.replace("$", "$$"),
                "target": target.replace("$", "$$"),
                "read_only": True,
            }
            for source, target in mounts.items()
        ],
    }
