"""What a peer reports to `dsgdam status`. It does not import torch."""

from enum import StrEnum


class PeerState(StrEnum):
    """The values of `state`. A peer whose run has ended reports its `RunStatus` instead."""

    WAITING = "waiting"
    TRAINING = "training"
    CHECKING = "checking"
    """`dsgdam peer --check` is testing the port."""

    # The client assigns these to a peer that did not answer.
    NO_ADDRESS = "no address"
    NOT_RUNNING = "not running"
    UNREACHABLE = "unreachable"
    REFUSED = "refused"
