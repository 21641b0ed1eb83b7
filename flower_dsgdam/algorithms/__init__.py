"""The minimax methods, one module each, and their shared components."""

from typing import Any

from flower_dsgdam.algorithms.dgda_vr import DgdaVr
from flower_dsgdam.algorithms.dm_hsgd import DmGda, DmHsgd
from flower_dsgdam.algorithms.dream import Dream
from flower_dsgdam.algorithms.dsgda import Dsgda
from flower_dsgdam.algorithms.local_sgda import LocalSgda, LocalSgdaPlus
from flower_dsgdam.algorithms.method import Method
from flower_dsgdam.algorithms.smoothed2_dsgdam import Smoothed2Dsgdam
from flower_dsgdam.algorithms.smoothed_sagda import SmoothedSagda

METHODS: dict[str, type[Method[Any]]] = {
    "smoothed2-dsgdam": Smoothed2Dsgdam,
    "dsgda": Dsgda,
    "dm-hsgd": DmHsgd,
    "dm-gda": DmGda,
    "dgda-vr": DgdaVr,
    "dream": Dream,
    "smoothed-sagda": SmoothedSagda,
    "local-sgda": LocalSgda,
    "local-sgda-plus": LocalSgdaPlus,
}
