import pytest

from tests.support.flower import OFFLINE_VARIABLES, FlowerEnvironment


@pytest.fixture(autouse=True)
def offline_environment(monkeypatch):
    for name, value in OFFLINE_VARIABLES.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(params=["simulation", "deployment"])
def make_grid(request):
    from tests.support.grids import FakeSimulationGrid, make_deployment_grid

    return FakeSimulationGrid if request.param == "simulation" else make_deployment_grid


@pytest.fixture
def flower():
    with FlowerEnvironment() as environment:
        yield environment
        assert environment.stop() == [], "these processes are still running"
