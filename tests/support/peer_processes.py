"""`dsgdam peer` processes on loopback, which a test can kill, suspend, restart and partition."""

import os
import signal
import sys
from contextlib import suppress

import grpc
import sklearn.datasets  # noqa: F401  # The fork server preloads it only if it is imported here.
import torch

from flower_dsgdam.cli.app import main
from flower_dsgdam.distributed.backends.grpc.endpoints import get_status
from flower_dsgdam.runtime import worker_process
from flower_dsgdam.runtime.bundle import Bundle, PeerFile
from flower_dsgdam.storage.run_directory import RunDirectory
from flower_dsgdam.training.run_spec import resolve_run_spec
from tests.support.peers import make_endpoints
from tests.support.polling import TIMEOUT, wait_until
from tests.support.tcp_proxy import install_proxies


def start_command(log_path, *arguments, **options):
    """Run `dsgdam` in a new process, forked from a server that has already imported torch."""
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
    process = worker_process.get_forkserver_context().Process(
        target=_run_command, args=(log_path, *map(str, arguments), *flags)
    )
    process.start()
    return process


def _run_command(log_path, *arguments):
    torch.set_num_threads(1)
    # If a launcher started the fork server, its children inherit a blocked SIGINT.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    with log_path.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.argv = ["dsgdam", *arguments]
    main()


class PeerCluster:
    """Methods take peer indices.

    With `proxy_options`, every link has a `FaultInjectingProxy` with these keyword arguments.
    """

    def __init__(self, directory, proxy_options=None, **options):
        spec = resolve_run_spec(options)
        self.names, self.directory, self.processes = spec.topology.names, directory, {}
        self.indices = range(len(self.names))
        self._endpoints = make_endpoints(spec.topology)
        self.proxies = {}
        if proxy_options is not None:
            self.proxies = install_proxies(self._endpoints, **proxy_options)
        for name, endpoint in self._endpoints.items():
            fields = {key: getattr(endpoint, key) for key in ("name", "bind_address", "addresses")}
            peer_file = PeerFile(
                run_id="test", data_is_local=False, options=spec.config.to_options(), **fields
            )
            Bundle(peer_file, spec.topology, endpoint.credentials).write(directory / name)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill(*self.processes)
        for proxy in self.proxies.values():
            proxy.close()

    def start(self, *peers):
        for peer in peers:
            bundle_directory = self.directory / self.names[peer]
            self.processes[peer] = start_command(bundle_directory / "log", "peer", bundle_directory)

    def send_signal(self, signal_number, *peers):
        for peer in peers:
            os.kill(self.processes[peer].pid, signal_number)

    def kill(self, *peers):
        for peer in peers:
            self.processes[peer].kill()
        self.wait_for_exit(*peers)

    def wait_for_exit(self, *peers):
        """Returns the exit codes, with None for a peer that has timed out."""
        for peer in peers:
            self.processes[peer].join(TIMEOUT)
        return [self.processes[peer].exitcode for peer in peers]

    def get_link_proxies(self, peer, neighbor):
        """The proxies of both directions."""
        edge = self.names[peer], self.names[neighbor]
        return [self.proxies[edge], self.proxies[edge[::-1]]]

    def get_status(self, peer):
        endpoint = self._endpoints[self.names[peer]]
        with suppress(grpc.RpcError):
            return get_status(endpoint.bind_address, endpoint.name, endpoint.credentials, 5)
        return {}

    def get_step(self, peer):
        return self.get_status(peer).get("step", -1)

    def wait_for_step(self, step, *peers):
        wait_until(lambda: all(self.get_step(peer) >= step for peer in peers), f"step {step}")

    def get_log(self, peer):
        path = self.directory / self.names[peer] / "log"
        return path.read_text() if path.exists() else ""

    def wait_for_log(self, peer, text, offset=0):
        wait_until(lambda: text in self.get_log(peer)[offset:], f"{text!r} in log {peer}")

    def get_run_directory(self, peer):
        return RunDirectory(self.directory / self.names[peer] / "run")

    def get_summary(self, peer):
        return self.get_run_directory(peer).read_summary().to_stored()

    def get_weights(self, peer):
        return self.get_run_directory(peer).read_result().model.tensors
