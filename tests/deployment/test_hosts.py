"""A fleet on separate virtual hosts, with firewalls."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from flower_dsgdam import simulate
from flower_dsgdam.storage.run_directory import RunDirectory
from tests.support.namespaces import require_executable, wait_while_running

# A ring stays connected when one link fails. North and east connect over IPv6, and west accepts no
# connections, as if behind NAT.
IPV4_ADDRESSES = {"east": "10.7.0.1", "north": "10.7.0.2", "south": "10.7.0.3", "west": "10.7.0.4"}
IPV6_ADDRESSES = {"east": "fd07::1", "north": "fd07::2"}
EDGES = [["east", "north"], ["north", "south"], ["south", "west"], ["west", "east"]]
DEVICES = [
    {"name": "east", "address": "east.example"},
    {"name": "north", "address": "[fd07::2]:7410"},
    {"name": "south", "address": "10.7.0.3:7420", "listen": "10.7.0.3"},
    {"name": "west"},
]
INBOUND_RULES = {
    "east": ["ip saddr 10.7.0.4 tcp dport 7400"],
    "north": ["ip6 saddr fd07::1 tcp dport 7410"],
    "south": ["ip saddr { 10.7.0.2, 10.7.0.4 } tcp dport 7420"],
    "west": [],
}
FIREWALL = """
table inet firewall {{
  chain blocked {{ }}
  chain input {{
    type filter hook input priority 0; policy drop;
    jump blocked; iif lo accept; meta l4proto ipv6-icmp accept; ct state established accept
    {rules}
  }}
}}
"""
THROTTLED_METHOD = '''
import time
from pathlib import Path

from flower_dsgdam.algorithms.smoothed2_dsgdam import Smoothed2Dsgdam


class ThrottledMethod(Smoothed2Dsgdam):
    """Sleeps while the flag file exists, so that the run cannot finish before the link fails."""

    def step(self, state, step, oracle, gossip):
        if step > 100 and Path({flag!r}).exists():
            time.sleep(0.5)
        super().step(state, step, oracle, gossip)
'''


def test_firewalled_hosts_match_the_simulator_after_a_link_failure(
    bridge, init, write_site_csv, tmp_path
):
    require_executable("nft")
    operator_directory, throttle_flag = tmp_path / "operator", tmp_path / "throttle"
    files = {
        name: write_site_csv(operator_directory / "data" / f"{name}.csv", index, 200 + 50 * index)
        for index, name in enumerate(IPV4_ADDRESSES)
    }
    (tmp_path / "throttled.py").write_text(THROTTLED_METHOD.format(flag=str(throttle_flag)))
    throttle_flag.touch()
    experiment = {"label": "readmitted", "steps": 600, "batch-size": "full", "eval-every": 50}
    fleet_experiment = experiment | {"algorithm": "throttled.py:ThrottledMethod", "peer-timeout": 5}
    devices = [device | {"data": "/srv/export.csv"} for device in DEVICES]
    result = init(devices, out="operator/fleet", experiment=fleet_experiment, topology=EDGES)
    assert result.exit_code == 0

    hosts, peers, runs = {}, {}, {}
    for name in IPV4_ADDRESSES:
        host_directory = tmp_path / name
        shutil.copytree(operator_directory / "fleet" / name, host_directory / "bundle")
        shutil.copy(files[name], host_directory / "export.csv")
        hosts[name] = host = bridge.add_host(
            IPV4_ADDRESSES[name], *([IPV6_ADDRESSES[name]] if name in IPV6_ADDRESSES else [])
        )
        host.mount(host_directory, "/srv")
        host.mount_tmpfs(operator_directory)
        host.write_hosts_file({"east.example": IPV4_ADDRESSES["east"]})
        rules = "; ".join(f"{rule} accept" for rule in INBOUND_RULES[name])
        host.run("nft", FIREWALL.format(rules=rules))
        runs[name] = RunDirectory(host_directory / "bundle" / "run")
    for name, host in hosts.items():
        host.mount_tmpfs(*(tmp_path / host_name for host_name in hosts))
        peers[name] = host.start("dsgdam", "peer", "/srv/bundle")

    def get_record(name, step):
        return next(
            (record for record in runs[name].open_metrics_log().records if record["step"] == step),
            None,
        )

    processes = peers.values()
    record_before_failure = wait_while_running(lambda: get_record("west", 100), *processes)
    hosts["south"].run(
        "nft", f"add rule inet firewall blocked ip saddr {IPV4_ADDRESSES['west']} drop"
    )
    wait_while_running(
        lambda: all(peer.log_contains("Regrouped") for peer in processes), *processes
    )
    state = get_links(hosts["west"])["south"]
    assert any(text in state for text in ("silent for", "no heartbeat", "not answer")), state
    hosts["south"].run("nft", "flush chain inet firewall blocked")
    # Each status request starts a process, so poll the log first.
    wait_while_running(lambda: peers["west"].log.read_text().count("Regrouped") > 1, *processes)
    wait_while_running(
        lambda: get_links(hosts["west"]) == {"east": "up", "south": "up"}, *processes
    )
    throttle_flag.unlink()

    simulate(
        data=operator_directory / "data", topology="ring", out=tmp_path / "simulated", **experiment
    )
    simulated = RunDirectory(tmp_path / "simulated")
    simulated_record = next(
        record for record in simulated.open_metrics_log().records if record["step"] == 100
    )
    for metric in ("test_auc", "gradient_norm"):
        assert record_before_failure[metric] == pytest.approx(simulated_record[metric], abs=1e-4)
    for name, peer in peers.items():
        peer.assert_exit_code(0)
        assert runs[name].read_summary().regroup_count >= 2
        models = (load_file(run.path / "model.safetensors") for run in (runs[name], simulated))
        torch.testing.assert_close(*models, atol=1e-4, rtol=0)


def get_links(host):
    process = host.start("dsgdam", "status", "/srv/bundle", "--json")
    process.wait()
    status = json.loads(process.log.read_text())
    return status["devices"]["west"]["links"]
