import pytest

from tests.support.throttling import Throttle


@pytest.fixture
def throttle(tmp_path):
    return Throttle(tmp_path / "throttle")
