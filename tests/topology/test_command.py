import pytest
import typer
from typer.testing import CliRunner

from flower_dsgdam.cli.topology import run_topology
from flower_dsgdam.errors import InputError


def run_command(*arguments):
    app = typer.Typer()
    app.command()(run_topology)
    return CliRunner().invoke(app, arguments, catch_exceptions=False).output


def test_command_prints_degrees_diameter_and_spectral_gap():
    output = " ".join(run_command("star", "--workers", "5").split())
    assert "degrees 1 to 4, mean 1.6 diameter 2 spectral gap 0.2 " in output


@pytest.mark.parametrize(
    ("generator", "worker_count"), [("ring", "1"), ("torus", "8"), ("ring", "500")]
)
def test_command_writes_plot(tmp_path, generator, worker_count):
    run_command(generator, "--workers", worker_count, "--picture", str(tmp_path / "graph.png"))
    assert (tmp_path / "graph.png").read_bytes().startswith(b"\x89PNG")


def test_command_rejects_unknown_plot_format(tmp_path):
    with pytest.raises(InputError, match=r"\.png"):
        run_command("ring", "--picture", str(tmp_path / "graph.doc"))
