"""A TCP proxy on loopback that delays, resets or blocks connections."""

import math
import socket
import struct
import threading
import time
from contextlib import suppress
from random import Random


class FaultInjectingProxy:
    def __init__(self, target, seed=0, jitter=0.0, reset_every=math.inf):
        """`jitter` is the maximum delay in seconds, and `reset_every` a byte count."""
        self._reset_every, self._forwarded_bytes, self.reset_count = reset_every, 0, 0
        host, _, port = target.rpartition(":")
        self._target, self._jitter, self._random = (host, int(port)), jitter, Random(seed)
        self._server = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._server.getsockname()[1]}"
        self._sockets, self._unblocked = set(), threading.Event()
        self._unblocked.set()
        threading.Thread(target=self._run_accept_loop, daemon=True).start()

    def block(self):
        """Stop forwarding, but keep the connections open."""
        self._unblocked.clear()

    def unblock(self):
        self._unblocked.set()

    def reset(self):
        """Reset every connection, which drops the data in flight."""
        connections, self._forwarded_bytes = list(self._sockets), 0
        self.reset_count += bool(connections)
        for connection in connections:
            with suppress(OSError):
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                connection.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()
        self.reset()
        self.unblock()

    def _run_accept_loop(self):
        with suppress(OSError):
            while True:
                client, _ = self._server.accept()
                threading.Thread(
                    target=self._handle_connection, args=(client,), daemon=True
                ).start()

    def _handle_connection(self, client):
        with client, suppress(OSError), socket.create_connection(self._target) as upstream:
            self._sockets |= {client, upstream}
            reverse_thread = threading.Thread(
                target=self._forward_bytes, args=(upstream, client), daemon=True
            )
            reverse_thread.start()
            self._forward_bytes(client, upstream)
            reverse_thread.join()
            self._sockets -= {client, upstream}

    def _forward_bytes(self, source, destination):
        with suppress(OSError):
            destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (data := source.recv(1 << 16)) and self._unblocked.wait():
                if self._jitter:
                    time.sleep(self._random.uniform(0, self._jitter))
                self._forwarded_bytes += len(data)
                if self._forwarded_bytes > self._reset_every:
                    self.reset()
                destination.sendall(data)
        self._unblocked.wait()
        with suppress(OSError):
            destination.shutdown(socket.SHUT_RDWR)


def install_proxies(endpoints, seed=0, **fault_options):
    """Route every connection through a proxy. Returns the proxies by `(client, server)` name."""
    proxies = {}
    for name, endpoint in endpoints.items():
        for neighbor, address in endpoint.addresses.items():
            proxies[name, neighbor] = FaultInjectingProxy(
                address, 100 * seed + len(proxies), **fault_options
            )
            endpoint.addresses[neighbor] = proxies[name, neighbor].address
    return proxies
