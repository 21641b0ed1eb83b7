"""A proxy on loopback that adds latency and limits bandwidth."""

import asyncio
import threading
from dataclasses import dataclass, replace
from time import monotonic

from flower_dsgdam.distributed.backends.grpc.backend import PeerEndpoint


@dataclass
class SlowLinkProxy:
    """Each direction of each connection has its own bandwidth. Both fields are mutable."""

    delay: float = 0.0
    bytes_per_second: float = float("inf")

    def __post_init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def wrap_endpoint(self, endpoint: PeerEndpoint) -> PeerEndpoint:
        """A copy of `endpoint` that connects to its neighbors through this proxy."""
        addresses = {
            name: self._start_listener(address) for name, address in endpoint.addresses.items()
        }
        return replace(endpoint, addresses=addresses)

    def _start_listener(self, address: str) -> str:
        host, port = address.split(":")

        async def handle_connection(
            reader: asyncio.StreamReader, writer: asyncio.StreamWriter
        ) -> None:
            try:
                upstream_reader, upstream_writer = await asyncio.open_connection(host, port)
            except OSError:
                writer.close()
                return
            directions = (
                self._forward_bytes(reader, upstream_writer),
                self._forward_bytes(upstream_reader, writer),
            )
            await asyncio.gather(*directions, return_exceptions=True)

        server_future = asyncio.run_coroutine_threadsafe(
            asyncio.start_server(handle_connection, host), self._loop
        )
        return f"{host}:{server_future.result().sockets[0].getsockname()[1]}"

    async def _forward_bytes(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        busy_until = 0.0  # When the link finishes transmitting the data read so far.
        try:
            while data := await reader.read(1 << 16):
                busy_until = max(busy_until, monotonic()) + len(data) / self.bytes_per_second
                self._loop.call_at(busy_until + self.delay, _write_if_open, writer, data)
        finally:
            self._loop.call_at(max(busy_until, monotonic()) + self.delay, writer.close)


def _write_if_open(writer: asyncio.StreamWriter, data: bytes) -> None:
    if not writer.is_closing():
        writer.write(data)
