"""Throttles a run, so that it cannot end before a fault is injected."""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from flower_dsgdam.algorithms.smoothed2_dsgdam import Smoothed2Dsgdam
from flower_dsgdam.atomic_files import write_atomically

STEP_DELAY = 0.2


@dataclass(frozen=True, kw_only=True)
class ThrottledMethod(Smoothed2Dsgdam):
    """Its results are bitwise identical to the default method's."""

    throttle_file: str = ""
    """Holds a step number. While the file exists, every step from that one on is delayed."""

    def step(self, state, step, oracle, gossip):
        with suppress(FileNotFoundError):
            if step >= int(Path(self.throttle_file).read_text()):
                time.sleep(STEP_DELAY)
        super().step(state, step, oracle, gossip)


class Throttle:
    """Controls `ThrottledMethod` in any process."""

    def __init__(self, path):
        self._path = path

    def enable_from_step(self, step):
        """Returns the options of a run that this throttle controls."""
        write_atomically(self._path, str(step))
        return {"algorithm": f"{__name__}:ThrottledMethod", "throttle_file": str(self._path)}

    def release(self):
        self._path.unlink()
