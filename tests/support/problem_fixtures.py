import pytest

SEEDED_DIRECTORIES = ("distributed", "models", "oracles", "problems", "training")


@pytest.fixture
def blobs():
    """240 rows of 6 features, in three overlapping classes of 140, 60 and 40 rows."""
    import torch

    generator = torch.Generator().manual_seed(0)
    classes = torch.tensor([0, 1, 2]).repeat_interleave(torch.tensor([140, 60, 40]))
    return torch.randn(240, 6, generator=generator) + 2 * torch.eye(6)[classes], classes


@pytest.fixture
def images(tmp_path):
    import numpy as np

    pixels = np.random.default_rng(0).integers(256, size=(60, 8, 8, 3), dtype=np.uint8)
    np.savez(tmp_path / "images.npz", images=pixels, labels=np.arange(60) % 2)
    return tmp_path / "images.npz"


@pytest.fixture
def make_executor():
    """A factory for the executor of a simulated run, before its first step."""
    from flower_dsgdam.runtime.simulator import build_simulation_trainer
    from flower_dsgdam.training.run_spec import resolve_run_spec

    def build_executor(**options):
        spec = resolve_run_spec({"workers": 3, "batch_size": 16} | options)
        return build_simulation_trainer(spec).setup().executor

    return build_executor


@pytest.fixture(autouse=True)
def seeded_modules(request):
    """Makes the initial weights of the modules that a test creates reproducible."""
    if request.path.parent.name in SEEDED_DIRECTORIES:
        import torch

        torch.manual_seed(0)


@pytest.fixture
def cifar(real_data):
    return {"data": real_data / "cifar10-train.npz", "test": real_data / "cifar10-test.npz"}
