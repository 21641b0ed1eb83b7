"""Parses and formats `host:port` addresses, and finds free ones."""

import re
import socket
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from ipaddress import IPv4Address, IPv6Address, ip_address

from flower_dsgdam.errors import InputError

PEER_PORT = 7400
WILDCARD_HOST, LOOPBACK = "::", "127.0.0.1"
"""gRPC binds `::` to every IPv4 and IPv6 address of the host."""

_ADDRESS_PATTERN = re.compile(
    r"(?:\[(?P<bracketed>[^]]+)\]|(?P<plain>[^:]+))(?::(?P<port>[0-9]{1,5}))?"
)
_DNS_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_HOST_NAME_PATTERN = re.compile(rf"(?:{_DNS_LABEL}\.)*(?![0-9]+$){_DNS_LABEL}")


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, default_port: int = PEER_PORT) -> "Address":
        """From `host`, `host:port`, `[IPv6]:port` or a bare IPv6 address."""
        host, port = text, default_port
        if match := _ADDRESS_PATTERN.fullmatch(text):
            host, port = match["bracketed"] or match["plain"], int(match["port"] or port)
        ip = _parse_ip(host)
        if 0 < port < 65536 and (ip or _HOST_NAME_PATTERN.fullmatch(host.lower())):
            return cls(str(ip or host.lower()), port)
        raise InputError(
            f"{text[:80]!r} is not an address; write a host name, IPv4 or [IPv6], and an optional "
            "port from 1 to 65535, as in 'pi-1.local:7400'."
        )

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        ip = _parse_ip(self.host)
        return ip.is_loopback if ip else self.host == "localhost"

    @property
    def is_wildcard(self) -> bool:
        ip = _parse_ip(self.host)
        return bool(ip and ip.is_unspecified)

    def to_bind_address(self) -> "Address":
        """The bind address for this advertised address, which can be a router's."""
        return self if self.is_loopback else replace(self, host=WILDCARD_HOST)

    def to_local_address(self) -> "Address":
        """The address at which a host that binds this one can connect to itself."""
        return (
            replace(self, host=LOOPBACK) if self.is_wildcard or self.host == "localhost" else self
        )


CONTROL_ADDRESS = Address(LOOPBACK, 9093)
"""The bind address of a fleet's SuperLink, behind the reverse proxy."""


def find_free_addresses(count: int) -> list[str]:
    """Loopback addresses whose ports are free at the time of the call."""
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [f"{LOOPBACK}:{server.getsockname()[1]}" for server in servers]


def _parse_ip(host: str) -> IPv4Address | IPv6Address | None:
    with suppress(ValueError):
        # A zone index names a local interface, so other hosts cannot use it.
        return None if "%" in host else ip_address(host)
    return None
