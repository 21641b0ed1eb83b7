"""The timeout and the polling loop for tests that wait for other threads or processes."""

import time

TIMEOUT = 180.0


def wait_until(predicate, description="the predicate", poll_interval=0.05, timeout=TIMEOUT):
    """Poll until `predicate()` is truthy, and return its result."""
    deadline = time.monotonic() + timeout
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"Timed out after {timeout:g} s: {description}"
        time.sleep(poll_interval)
    return result
