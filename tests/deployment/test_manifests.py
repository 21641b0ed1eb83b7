"""Validates the manifests with the real tools, and runs their command lines unmodified."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from base64 import b64decode
from pathlib import Path

import pytest
import yaml

from flower_dsgdam.storage.run_directory import RunDirectory
from tests.support.cli import run_cli
from tests.support.namespaces import require_executable, wait_while_running

DEPLOY_DIRECTORY = Path(__file__).parents[2] / "deploy"
SPECIAL_CHARACTER_PATH = '/data/site "1": 100% $HOME/rows.csv'
EDGE_CASE_DEVICES = [
    {
        "name": "1e3",
        "address": "[2001:db8::1]:81",
        "data": SPECIAL_CHARACTER_PATH,
        "device": "cuda:1",
    },
    {"name": "no", "address": "no.example", "data": "rows.csv", "node": "pi.lan", "memory-mb": 900},
    {"name": "y" * 63, "data": "/rows.csv", "test": "/test.csv", "image": "hub.example/peer:1"},
]


@pytest.fixture
def example_fleet(tmp_path):
    result = run_cli(
        "fleet", "init", DEPLOY_DIRECTORY / "fleet.local.toml", "--out", tmp_path / "example"
    )
    assert result.exit_code == 0
    return tmp_path / "example"


@pytest.fixture
def edge_case_fleet(init, tmp_path):
    assert init(EDGE_CASE_DEVICES, superlink="hub.example", topology="line").exit_code == 0
    return tmp_path / "fleet"


def run_command(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    return result.stdout


def read_resources(output_directory):
    files = (
        output_directory / "manifests/kubernetes.yaml",
        output_directory / "operator/kubernetes-secrets.yaml",
    )
    resources = (resource for file in files for resource in yaml.safe_load_all(file.read_text()))
    return {(resource["kind"], resource["metadata"]["name"]): resource for resource in resources}


def mount_service_volumes(host, output_directory, file, name):
    """Mount a Compose service's volumes on `host`, and return the service's definition."""
    service = yaml.safe_load((output_directory / "manifests" / file).read_text())["services"][name]
    for volume in service["volumes"]:
        if volume["type"] == "volume":
            (source := output_directory.parent / volume["source"]).mkdir()
            host.mount(source, volume["target"])
        else:
            host.mount(output_directory / "manifests" / volume["source"], volume["target"], "ro")
    return service


@pytest.fixture
def host(bridge):
    host = bridge.add_host()
    host.mount_tmpfs("/srv", "/var/lib")
    return host


def test_committed_example_manifests_are_current(example_fleet):
    def read_files(directory):
        return {
            path.relative_to(directory): path.read_text()
            for path in directory.rglob("*")
            if path.is_file()
        }

    remedy = "run `dsgdam fleet init` on the example, and copy its manifests to deploy/"
    expected = read_files(example_fleet / "manifests")
    assert read_files(DEPLOY_DIRECTORY / "manifests") == expected, remedy


def test_dockerfile_user_and_state_directory_match_the_manifests(example_fleet):
    dockerfile = (DEPLOY_DIRECTORY / "Dockerfile").read_text()
    compose = yaml.safe_load((example_fleet / "manifests/compose.yaml").read_text())
    peer, image_user = compose["services"]["alpha"], re.findall("^USER (.*)", dockerfile, re.M)[-1]
    assert image_user.split(":") == re.findall(r"\d+", peer["user"])
    assert f"install -d -m 1777 {peer['volumes'][-1]['target']}" in dockerfile
    for sources in re.findall(r"^COPY (.*) \S+$", dockerfile, re.M):
        assert all((DEPLOY_DIRECTORY.parent / source).exists() for source in sources.split())


def test_systemd_accepts_the_units_and_rates_them_as_hardened(example_fleet, edge_case_fleet):
    analyze = require_executable("systemd-analyze")
    units = [
        unit
        for output_directory in (example_fleet, edge_case_fleet)
        for unit in output_directory.glob("manifests/systemd/*")
    ]
    assert len(units) == 6
    run_command(analyze, "verify", *units)
    for unit in units[2:]:
        run_command(analyze, "security", "--offline=true", "--threshold=25", unit)


@pytest.mark.parametrize("file", ["compose.yaml", "compose.flower.yaml"])
def test_compose_accepts_the_files_and_preserves_special_characters(
    example_fleet, edge_case_fleet, file
):
    has_plugin = (
        shutil.which("docker")
        and not subprocess.run(["docker", "compose", "version"], capture_output=True).returncode
    )
    compose = ["docker", "compose"] if has_plugin else [require_executable("docker-compose")]
    run_command(*compose, "-f", example_fleet / "manifests" / file, "config")
    resolved = yaml.safe_load(
        run_command(*compose, "-f", edge_case_fleet / "manifests" / file, "config")
    )
    volumes = [volume for service in resolved["services"].values() for volume in service["volumes"]]
    assert SPECIAL_CHARACTER_PATH.replace("$", "$$") in [volume["source"] for volume in volumes]


def test_kubernetes_schemas_accept_every_resource(example_fleet, edge_case_fleet):
    files = [
        file
        for output_directory in (example_fleet, edge_case_fleet)
        for file in output_directory.glob("*/kubernetes*.yaml")
    ]
    report = run_command(sys.executable, "-m", "kubernetes_validate", "--strict", *files)
    assert (
        report.count("passed for")
        == len(read_resources(example_fleet)) + len(read_resources(edge_case_fleet))
        == 28
    )


def test_kubernetes_pins_each_peer_and_allows_only_the_graphs_edges(edge_case_fleet):
    resources = read_resources(edge_case_fleet)
    pod = resources["Deployment", "no"]["spec"]["template"]["spec"]
    assert pod["nodeSelector"] == {"kubernetes.io/hostname": "pi.lan"}
    assert pod["containers"][0]["resources"]["limits"] == {"memory": "900Mi"}
    assert resources["Service", "peers"]["spec"]["publishNotReadyAddresses"]
    (ingress_rule,) = resources["NetworkPolicy", "1e3"]["spec"]["ingress"]
    assert ingress_rule["from"] == [
        {"podSelector": {"matchLabels": {"flower-dsgdam/device": "no"}}}
    ]
    assert ingress_rule["ports"] == [{"protocol": "TCP", "port": 81}]


def test_systemd_compose_and_kubernetes_commands_train_and_then_serve_status(
    example_fleet, host, tmp_path
):
    compose = mount_service_volumes(host, example_fleet, "compose.yaml", "beta")

    unit = (example_fleet / "manifests/systemd/dsgdam-alpha.service").read_text()
    host.mount(example_fleet / "alpha", "/srv/dsgdam/alpha", "ro")
    host.run_shell(f"mkdir /var/lib/{re.search('StateDirectory=(.*)', unit)[1]}")

    resources = read_resources(example_fleet)
    (secret := tmp_path / "secret").mkdir()
    for file, content in resources["Secret", "gamma"]["data"].items():
        (secret / file).touch(0o600)
        (secret / file).write_bytes(b64decode(content))
    (container,) = resources["Deployment", "gamma"]["spec"]["template"]["spec"]["containers"]
    host.mount(secret, container["volumeMounts"][0]["mountPath"], "ro")
    deployments = (resource for (kind, _), resource in resources.items() if kind == "Deployment")
    dns_template = "{0[spec][template][spec][hostname]}.{0[spec][template][spec][subdomain]}"
    dns_template += ".{0[metadata][namespace]}.svc"
    host.write_hosts_file(
        {dns_template.format(deployment): "127.0.0.1" for deployment in deployments}
    )

    commands = (
        shlex.split(re.search("ExecStart=(.*)", unit)[1]),
        compose["command"],
        container["command"],
    )
    peers = [host.start(*command) for command in commands]
    wait_while_running(
        lambda: all(peer.log_contains("Serving status requests") for peer in peers), *peers
    )
    host.run(*compose["healthcheck"]["test"][1:])
    host.run(*container["livenessProbe"]["exec"]["command"])
    statuses = json.loads(host.run("dsgdam", "status", "/srv/dsgdam/gamma", "--json"))["devices"]
    assert [status["state"] for status in statuses.values()] == ["complete"] * 3
    for peer in peers:
        peer.terminate()
    for name, peer in zip(("alpha", "beta", "gamma"), peers, strict=True):
        peer.assert_exit_code(0)
        assert RunDirectory(tmp_path / "state-beta" / name).read_summary().status == "complete"


def test_flower_commands_accept_only_registered_nodes_and_local_users(init, bridge, tmp_path):
    init([{"name": name, "address": f"{name}.example"} for name in "ab"], superlink="10.7.0.1")
    output_directory = tmp_path / "fleet"
    server_host, node_host = bridge.add_host("10.7.0.1"), bridge.add_host("10.7.0.2")
    flower_home = output_directory / "operator/flower"
    environment = {
        "HOME": str(tmp_path),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
    }
    for host in (server_host, node_host):
        host.mount_tmpfs("/srv", "/var/lib")

    def start_service(host, name):
        service = mount_service_volumes(host, output_directory, "compose.flower.yaml", name)
        return host.start(*service["command"], **environment)

    def start_flwr(host, *arguments):
        return host.start(
            "flwr", "supernode", *arguments, FLWR_HOME=str(flower_home), **environment
        )

    superlink, gate = start_service(server_host, "superlink"), start_service(server_host, "gate")
    wait_while_running(
        lambda: superlink.log_contains("Uvicorn running") and gate.log_contains("complete"),
        superlink,
        gate,
    )
    listeners = {line.split()[3] for line in server_host.run("ss", "-Hltn").splitlines()}
    assert listeners == {"127.0.0.1:9093", "0.0.0.0:8000"}
    start_flwr(server_host, "register", flower_home / "a.pub").assert_exit_code(0)

    config = (flower_home / "config.toml").read_text()
    (flower_home / "config.toml").write_text(config.replace("127.0.0.1:9093", "10.7.0.1:8000"))
    assert "403" in start_flwr(node_host, "register", flower_home / "b.pub").assert_exit_code(1)
    (flower_home / "config.toml").write_text(config)

    registered = start_service(node_host, "supernode-a")
    unregistered = start_service(node_host, "supernode-b")
    assert unregistered.wait(240) != 0
    wait_while_running(lambda: registered.log_contains("SuperNode ID"), superlink, gate, registered)
    output = start_flwr(server_host, "list", "--format=json").assert_exit_code(0)
    nodes = json.loads(output)["nodes"]
    assert [node["status"] for node in nodes] == ["online"]
