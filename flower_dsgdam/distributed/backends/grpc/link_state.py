"""The state of a link to a neighbor, as callers and operators see it."""

from dataclasses import dataclass
from enum import Enum, auto


class LinkStatus(Enum):
    UP = auto()
    CONNECTING = auto()
    """No packet has arrived in the current session, and nothing has failed."""
    NOT_LISTENING = auto()
    """The neighbor's host refused the TCP connection."""
    UNREACHABLE = auto()
    """The last connection attempt timed out, or failed for a reason that has no other status."""
    UNTRUSTED = auto()
    """The neighbor's certificate failed verification."""
    CONFIG_MISMATCH = auto()
    """The neighbor has a different handshake configuration or protocol version."""
    SESSION_DECLINED = auto()
    """The handshake opened no session: one endpoint is in backoff or is shutting down."""
    SESSION_RESET = auto()
    """The neighbor restarted or closed the session."""
    HEARTBEAT_TIMEOUT = auto()
    PROTOCOL_ERROR = auto()
    PEER_SHUTDOWN = auto()


@dataclass(frozen=True)
class LinkState:
    status: LinkStatus
    detail: str
    """For logs and `dsgdam status`. Code compares `status`, never this text."""


UP = LinkState(LinkStatus.UP, "up")
"""Its `detail` is a documented value of `dsgdam status --json`."""
CONNECTING = LinkState(LinkStatus.CONNECTING, "not connected yet")
SESSION_DECLINED = LinkState(LinkStatus.SESSION_DECLINED, "it does not accept a new session yet")
SESSION_RESET = LinkState(LinkStatus.SESSION_RESET, "it restarted or closed the session")
PEER_SHUTDOWN = LinkState(LinkStatus.PEER_SHUTDOWN, "it shut down")
