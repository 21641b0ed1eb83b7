"""Kubernetes resources for k3s. Peers resolve each other's addresses through a headless Service."""

from base64 import b64encode
from dataclasses import replace
from pathlib import PurePosixPath
from posixpath import normpath
from typing import Any

from flower_dsgdam.deployment.fleet_file import Fleet, HostConfig
from flower_dsgdam.deployment.manifests import service
from flower_dsgdam.runtime.address import WILDCARD_HOST, Address
from flower_dsgdam.runtime.bundle import Bundle

Resource = dict[str, Any]

SECRETS_FILE = "kubernetes-secrets.yaml"
SERVICE_NAME, DEVICE_LABEL = "peers", "flower-dsgdam/device"
APP_LABELS = {"app.kubernetes.io/name": "flower-dsgdam"}
DATA_DIRECTORY = PurePosixPath("/srv/data")
MEMORY_REQUEST_MB, DEFAULT_MEMORY_LIMIT_MB, LARGE_MEMORY_LIMIT_MB = 512, 2048, 6144


def render_workloads(fleet: Fleet) -> str:
    ports = sorted({host.bind_address.port for host in fleet.hosts.values()})
    service_spec = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": APP_LABELS,
        "ports": [{"name": f"peer-{port}", "port": port} for port in ports],
    }
    resources = [
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": _get_namespace(fleet)}},
        _build_resource(fleet, "v1", "Service", SERVICE_NAME, spec=service_spec),
    ]
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "5Gi"}}}
    for name, host in fleet.hosts.items():
        policy, deployment = _build_network_policy(fleet, host), _build_deployment(host)
        resources += [
            _build_resource(fleet, "v1", "PersistentVolumeClaim", name, spec=claim),
            _build_resource(fleet, "networking.k8s.io/v1", "NetworkPolicy", name, spec=policy),
            _build_resource(fleet, "apps/v1", "Deployment", name, spec=deployment),
        ]
    return service.render_yaml(*resources)


def render_secrets(fleet: Fleet, bundles: dict[str, Bundle]) -> str:
    """Each device's bundle, with the addresses and paths that apply inside the cluster."""
    resources, domain = [], f"{SERVICE_NAME}.{_get_namespace(fleet)}.svc"
    for name, host in fleet.hosts.items():
        options = host.options | {key: _get_mount_path(host, key) for key in host.paths}
        addresses = {
            neighbor: f"{neighbor}.{domain}:{fleet.hosts[neighbor].bind_address.port}"
            for neighbor in fleet.topology.neighbors(name)
        }
        changes = {
            "bind_address": str(Address(WILDCARD_HOST, host.bind_address.port)),
            "addresses": addresses,
            # Only the allocated GPU is visible in a pod, so the index is dropped.
            "options": options | {"device": "cuda" if host.has_gpu else "cpu"},
        }
        bundle = replace(bundles[name], peer=bundles[name].peer.model_copy(update=changes))
        files = bundle.build_files() | fleet.source_files
        data = {file_name: b64encode(content).decode() for file_name, content in files.items()}
        resources.append(_build_resource(fleet, "v1", "Secret", name, data=data))
    return service.render_yaml(*resources)


def _get_namespace(fleet: Fleet) -> str:
    return f"dsgdam-{fleet.name}"


def _build_resource(fleet: Fleet, version: str, kind: str, name: str, **body: Any) -> Resource:
    metadata = {"name": name, "namespace": _get_namespace(fleet), "labels": APP_LABELS}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **body}


def _get_mount_path(host: HostConfig, key: str) -> str:
    """Keeps the file name, since its suffix determines the format."""
    return str(DATA_DIRECTORY / key / PurePosixPath(host.paths[key]).name)


def _build_network_policy(fleet: Fleet, host: HostConfig) -> Resource:
    """Allows only the graph's edges and DNS."""

    def select_pod(name: str) -> Resource:
        return {"podSelector": {"matchLabels": {DEVICE_LABEL: name}}}

    def build_ports(name: str) -> list[Resource]:
        return [{"protocol": "TCP", "port": fleet.hosts[name].bind_address.port}]

    kube_system = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "kube-system"}}
    }
    dns = {
        "to": [kube_system],
        "ports": [{"protocol": protocol, "port": 53} for protocol in ("UDP", "TCP")],
    }
    neighbors = fleet.topology.neighbors(host.name)
    return select_pod(host.name) | {
        "policyTypes": ["Ingress", "Egress"],
        "ingress": [
            {"from": [select_pod(name)], "ports": build_ports(host.name)} for name in neighbors
        ],
        "egress": [
            *({"to": [select_pod(name)], "ports": build_ports(name)} for name in neighbors),
            dns,
        ],
    }


def _build_deployment(host: HostConfig) -> Resource:
    labels = APP_LABELS | {DEVICE_LABEL: host.name}
    volumes = [
        {"name": "bundle", "secret": {"secretName": host.name, "defaultMode": 0o440}},
        {"name": "state", "persistentVolumeClaim": {"claimName": host.name}},
        {"name": "tmp", "emptyDir": {}},
    ]
    for key, path in host.paths.items():
        host_path = normpath(service.BUNDLES_DIRECTORY / host.name / path)
        volumes.append({"name": key, "hostPath": {"path": host_path}})
    pod = {
        "hostname": host.name,
        "subdomain": SERVICE_NAME,
        "nodeSelector": {"kubernetes.io/hostname": host.kubernetes_node},
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": service.STOP_TIMEOUT,
        "securityContext": {
            "runAsNonRoot": True,
            **dict.fromkeys(("runAsUser", "runAsGroup", "fsGroup"), service.USER_ID),
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [_build_container(host)],
        "volumes": volumes,
    }
    if host.has_gpu:
        pod["runtimeClassName"] = "nvidia"
    return {
        "replicas": 1,
        "strategy": {"type": "Recreate"},
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": pod},
    }


def _build_container(host: HostConfig) -> Resource:
    # The built-in gRPC probe cannot present a client certificate.
    probe = {
        "exec": {"command": service.build_probe(host)},
        "periodSeconds": service.PROBE_INTERVAL,
        "timeoutSeconds": service.PROBE_TIMEOUT,
    }
    needs_large_limit = host.has_gpu or host.options.get("model") == "resnet18"
    memory_mb = host.memory_mb or (
        LARGE_MEMORY_LIMIT_MB if needs_large_limit else DEFAULT_MEMORY_LIMIT_MB
    )
    limits = {"memory": f"{memory_mb}Mi"} | ({"nvidia.com/gpu": "1"} if host.has_gpu else {})
    requests = {"cpu": "500m", "memory": f"{min(memory_mb, MEMORY_REQUEST_MB)}Mi"}
    read_only_mounts = {"bundle": str(service.BUNDLES_DIRECTORY / host.name)}
    read_only_mounts |= {key: _get_mount_path(host, key) for key in host.paths}
    return {
        "name": "peer",
        "image": host.image,
        "imagePullPolicy": "IfNotPresent",
        "command": service.build_command(host),
        "ports": [{"name": "peer", "containerPort": host.bind_address.port}],
        "startupProbe": probe
        | {"failureThreshold": service.START_TIMEOUT // service.PROBE_INTERVAL},
        "livenessProbe": probe | {"failureThreshold": 5},
        "resources": {"requests": requests, "limits": limits},
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
        "volumeMounts": [
            *(
                {"name": key, "mountPath": path, "readOnly": True}
                for key, path in read_only_mounts.items()
            ),
            {"name": "state", "mountPath": str(service.STATE_DIRECTORY)},
            {"name": "tmp", "mountPath": "/tmp"},
        ],
    }
