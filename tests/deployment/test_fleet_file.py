import tomllib

import pytest

from flower_dsgdam.deployment.fleet_file import read_fleet
from flower_dsgdam.runtime.address import Address
from flower_dsgdam.runtime.bundle import Bundle
from tests.support.cli import run_cli

A, B, C = ({"name": name, "address": f"{name}.example"} for name in "abc")


@pytest.mark.parametrize(
    ("text", "advertised_address", "bind_address"),
    [
        ("Pi-1.local", "pi-1.local:7400", "[::]:7400"),
        ("192.0.2.1:81", "192.0.2.1:81", "[::]:81"),
        ("2001:DB8:0::1", "[2001:db8::1]:7400", "[::]:7400"),
        ("[::1]:9", "[::1]:9", "[::1]:9"),
        ("localhost", "localhost:7400", "localhost:7400"),
    ],
)
def test_address_parses_host_names_ipv4_and_ipv6(text, advertised_address, bind_address):
    assert str(Address.parse(text)) == advertised_address
    assert str(Address.parse(text).to_bind_address()) == bind_address


@pytest.mark.parametrize(
    ("devices", "keys", "message"),
    [
        ([A, B | {"name": "A"}], {}, "named 'a' and 'A'"),
        (
            [A, B | {"address": "A.example:7400"}],
            {},
            "a and b both have the address a.example:7400",
        ),
        ([A | {"address": "localhost"}, B | {"address": "127.0.0.1"}], {}, "both have the address"),
        ([A, B | {"name": "../b"}], {}, "DNS label, got '../b'"),
        ([A, B | {"name": "pi_2"}], {}, "DNS label, got 'pi_2'"),
        ([A, B | {"name": "Operator"}], {}, "'operator' is reserved"),
        ([A, B, C], {"topology": [["a", "b"]]}, "no node for c"),
        ([A, B], {"topology": [["a", "b"], ["b", "x"]]}, "unknown workers: x"),
        ([A, B | {"address": "http://b"}], {}, "The device b: 'http://b' is not an address"),
        ([A, B | {"address": "b:70000"}], {}, "is not an address"),
        ([A, B | {"address": "192.0.2.300"}], {}, "is not an address"),
        ([A, B | {"address": "0.0.0.0"}], {}, "'address' must not be a wildcard"),
        ([A, B | {"address": "127.0.0.1"}], {}, "loopback address"),
        ([A, {"name": "b"}, {"name": "c"}], {}, "b and c are neighbors, but neither"),
        ([A, B | {"adress": "b"}], {}, "did you mean 'address'"),
        ([A, B | {"device": "gpu"}], {}, "'device' must be cpu"),
        ([A | {"data": "/a.csv"}, B], {}, "'data' is missing for b"),
        ([A, B], {"experiment": {"data": "/a.csv"}}, "set 'data' under each device"),
        ([A | {"data": "~/a.csv"}, B | {"data": "b.csv"}], {}, "'data' must be a path"),
        ([A, B], {"experiment": {"workers": 3}}, "'workers' must equal the device count 2, got 3"),
        ([A, B], {"experiment": {"stepz": 3}}, "did you mean 'steps'"),
        ([A, B], {"experiment": {"out": "x"}}, "cannot have 'out'"),
        ([A, B], {"experiment": "absent.toml"}, "absent.toml"),
        ([A, B], {"steps": 3}, "no key 'steps'"),
        ([A, B], {"image": "x y"}, "'image' must be"),
        ([A, B], {"superlink": "hub:9093"}, "'superlink' must not use port 9093"),
        ([A, B], {"name": "my fleet"}, "'name' must be"),
        ([], {}, "'device'"),
        ([A, B | {"memory-mb": 1}], {}, "'device.memory-mb' must be"),
        ([A, B | {"kubernetes_node": "b"}], {}, "no key 'kubernetes-node'"),
        ([A, B], {"run_label": "2"}, "no key 'run-label'"),
    ],
)
def test_invalid_fleet_file_prints_one_error_and_writes_nothing(
    init, tmp_path, devices, keys, message
):
    result = init(devices, **keys)
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert message in result.stderr
    assert not (tmp_path / "fleet").exists()


@pytest.mark.parametrize("key", ["memory-mb", "memory_mb"])
def test_memory_limit_key_accepts_kebab_case_and_snake_case(init, tmp_path, key):
    init([A | {key: 900}, B])
    assert read_fleet(tmp_path / "fleet.toml").hosts["a"].memory_mb == 900


def test_source_files_with_the_same_name_are_rejected(init, tmp_path):
    options = {"problem": "problem/custom.py:AUC", "algorithm": "algorithm/custom.py:Dsgda"}
    for key in options:
        (tmp_path / key).mkdir()
        (tmp_path / key / "custom.py").write_text(
            "from flower_dsgdam.algorithms.dsgda import Dsgda\n"
            f"from flower_dsgdam.problems.auc import AUC  # For the {key}.\n"
        )
    assert "both named custom.py" in init([A, B], experiment=options).stderr


def test_fleet_without_data_warns_about_the_default_dataset(init):
    assert "built-in digits" in init([A, B]).stderr


def test_fleet_file_accepts_bom_and_crlf(init, tmp_path):
    init([A, B])
    unix_path, windows_path = tmp_path / "fleet.toml", tmp_path / "windows.toml"
    windows_path.write_text(unix_path.read_text(), "utf-8-sig", newline="\r\n")
    assert read_fleet(windows_path).hosts == read_fleet(unix_path).hosts


def test_init_does_not_require_remote_data_or_gpus(init, tmp_path):
    options = {"data": "/remote/a.csv", "device": "cuda:1", "listen": "192.0.2.1:81"}
    assert init([A | options, B | {"data": "b.csv"}]).exit_code == 0
    peer = Bundle.read(tmp_path / "fleet/a").peer
    assert peer.options | {"listen": peer.bind_address} == peer.options | options
    assert Bundle.read(tmp_path / "fleet/b").peer.addresses == {"a": "a.example:7400"}


def test_topology_path_is_relative_to_the_experiment_file(init, tmp_path):
    (directory := tmp_path / "experiments").mkdir()
    (directory / "edges.txt").write_text("a c\nc b\n")
    (directory / "line.toml").write_text('topology = "edges.txt"\nbatch_size = 7\n')
    assert init([A, B, C], experiment="experiments/line.toml").exit_code == 0
    stored = tomllib.loads((tmp_path / "fleet/a/peer.toml").read_text())
    assert (list(stored["addresses"]), stored["experiment"]["batch-size"]) == (["c"], 7)


def test_loopback_device_data_is_relative_to_the_fleet_file(
    init, devices, write_site_csv, tmp_path
):
    write_site_csv(tmp_path / "rows.csv", 0)
    init([device | {"data": "rows.csv"} for device in devices], experiment={"label": "readmitted"})
    assert run_cli("peer", tmp_path / "fleet/a", "--check").exit_code == 0
