import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

# Their fixtures import torch and gRPC on use, so that loading them affects no other test.
pytest_plugins = ["tests.support.fleet_fixtures", "tests.support.problem_fixtures"]

# Tests run in parallel, and torch's thread pools are very slow on oversubscribed cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A shell starts background jobs with SIGINT ignored, which the processes under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")

DATA_DIRECTORY = Path(
    os.environ.get("DSGDAM_TEST_DATA", Path(__file__).parents[2] / "shared" / "data")
)


@pytest.fixture(scope="session")
def real_data():
    """The directory with a9a, w8a, ijcnn1 and a subset of CIFAR-10."""
    if not (DATA_DIRECTORY / "a9a").exists():
        pytest.skip(f"a9a is not in {DATA_DIRECTORY}; set DSGDAM_TEST_DATA to its directory")
    return DATA_DIRECTORY
