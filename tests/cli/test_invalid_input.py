"""Invalid input prints one error and exits with status 2, without starting or writing anything."""

from pathlib import Path

import pytest

from tests.support.cli import run_cli

FILES = {
    "malformed": "1 1:2\n0 1:3\n1 2:x\n",
    "one-class": "1 1:2\n" * 50,
    "tiny": "1 1:2\n0 1:3\n" * 3,
    "huge-index": "1 1:2\n0 10000000000:3\n",
    "two-parts.txt": "a b\nc d\n",
    "typo.toml": "stesp = 10\n",
    "broken.toml": "steps = \n",
    "graph.toml": "topology = 3\n",
    "used/notes.txt": "user file",
}


@pytest.mark.parametrize("command", ["simulate", "launch"])
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--data absent.csv", "absent.csv"),
        ("--data malformed", "ine 3"),
        ("--data one-class", "one class only"),
        ("--data tiny --workers 50", "more workers (50)"),
        ("--data huge-index", "ine 2"),
        ("--topology two-parts.txt", "disconnected"),
        ("--topology rnig", "ring"),
        ("--rho-eta2 1.5", "rho-eta2"),
        ("--eta 1 --beta-hat 0.9", "beta-hat"),
        ("--steps 0", "steps"),
        ("--steps many", "steps"),
        ("--step-size nan", "step-size"),
        ("--batch-szie 3", "batch-size"),
        ("--algorithm dsgda --gamma 1", "gamma"),
        ("typo.toml", "'steps'"),
        ("broken.toml", "line 1"),
        ("graph.toml", "networkx graph, got 3"),
        ("--out used", "not empty"),
        ("--out absent --resume", "no run to resume"),
    ],
)
def test_error_names_the_cause(tmp_path, monkeypatch, command, arguments, cause):
    monkeypatch.chdir(tmp_path)
    Path("used").mkdir()
    for name, text in FILES.items():
        Path(name).write_text(text)
    before = set(tmp_path.rglob("*"))

    result = run_cli(command, *arguments.split())

    assert result.exit_code == 2
    (message,) = result.stderr.splitlines()
    assert cause in message
    assert set(tmp_path.rglob("*")) == before
