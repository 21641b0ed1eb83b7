"""Runs the three-clinic example of docs/deployment.md, with its fleet file and commands."""

import csv
import json
import re
import shlex
import shutil
from contextlib import chdir
from pathlib import Path

from sklearn.metrics import roc_auc_score

from tests.support.cli import run_cli
from tests.support.namespaces import wait_while_running

GUIDE = (Path(__file__).parents[2] / "docs" / "deployment.md").read_text()
EXAMPLE = next(
    section for section in GUIDE.split("\n## ") if "<!-- file: fleet.toml -->" in section
)
ADDRESSES = {"north": "192.168.1.11", "south": "192.168.1.12", "mobile": "192.168.1.13"}


def test_documented_fleet_trains_and_predicts_despite_a_power_failure(
    bridge, write_site_csv, tmp_path
):
    lines = re.findall(r"^(?:\$ )?(dsgdam .*)", EXAMPLE, re.MULTILINE)
    init, check, peer, status, predict, report = lines

    def create_host(name, address):
        (tmp_path / name).mkdir(exist_ok=True)
        host = bridge.add_host(address)
        host.mount(tmp_path / name, "/srv")
        host.write_hosts_file({"north.local": ADDRESSES["north"]})
        return host

    def start_command(name, line):
        return hosts[name].start(*shlex.split(line.replace("north", name)))

    operator_host = create_host("office", "192.168.1.2")
    (tmp_path / "office/fleet.toml").write_text(re.search("```toml\n(.*?)```", EXAMPLE, re.S)[1])
    with chdir(tmp_path / "office"):
        assert run_cli(*shlex.split(init)[1:]).exit_code == 0
    hosts, runs = {name: create_host(name, address) for name, address in ADDRESSES.items()}, {}
    for seed, name in enumerate(hosts):
        write_site_csv(tmp_path / name / "data/export.csv", seed)
        runs[name] = tmp_path / name / "dsgdam" / name / "run"
        shutil.copytree(tmp_path / "office/fleet" / name, runs[name].parent)

    peers = {name: start_command(name, peer) for name in ("south", "mobile")}
    check_output = start_command("north", check).assert_exit_code(0)
    assert '"smoker"' in check_output
    assert "P0-0" not in check_output
    peers["north"] = start_command("north", peer)
    wait_while_running(
        lambda: any(runs["north"].glob("checkpoints/*.safetensors")), *peers.values()
    )
    # Delete the link first, so that the neighbors receive no shutdown notice or TCP reset.
    hosts["north"].run_shell("ip link delete eth0")
    peers["north"].kill()
    hosts["north"] = create_host("north", ADDRESSES["north"])

    table = operator_host.start(*shlex.split(status), directory="/srv").assert_exit_code(3)
    assert re.search(r"north +not running", table)
    assert re.search(r"south +\w+ +\d+/1000 .*test AUC.*mobile", table)
    peers["north"] = start_command("north", peer)
    logs = {name: process.assert_exit_code(0) for name, process in peers.items()}
    assert "step 0/" not in logs["north"]
    assert json.loads((runs["north"] / "summary.json").read_text())["regroups"] >= 1

    def run_in_process(name, line):
        """Avoids the time that a new process takes to import torch."""
        line = line.replace("north", name).replace("/srv", str(tmp_path / name))
        result = run_cli(*shlex.split(line.replace("new-patients.csv", str(patients)))[1:])
        assert result.exit_code == 0, result.stderr
        return result.stdout

    patients = write_site_csv(tmp_path / "new-patients.csv", 5)
    (predictions,) = {run_in_process(name, predict) for name in hosts}
    scores = [float(row["score"]) for row in csv.DictReader(predictions.splitlines())]
    labels = [line.endswith("yes") for line in patients.read_text().splitlines()[1:]]
    assert roc_auc_score(labels, scores) > 0.85
    assert "test AUC" in Path(run_in_process("north", report).strip()).read_text()
