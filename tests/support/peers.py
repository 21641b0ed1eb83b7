"""Real gRPC peers as threads of the test process, which start much faster than processes."""

from concurrent.futures import ThreadPoolExecutor

from flower_dsgdam.distributed.backends.grpc.backend import PeerEndpoint
from flower_dsgdam.distributed.backends.grpc.tls import Credentials, make_authority, make_identity
from flower_dsgdam.runtime.address import find_free_addresses
from flower_dsgdam.runtime.peer import Peer
from flower_dsgdam.runtime.simulator import Result
from flower_dsgdam.storage.metrics_log import MetricsLog
from flower_dsgdam.training.callbacks import MetricsLogCallback
from flower_dsgdam.training.run_spec import resolve_run_spec


def make_endpoints(topology, authority=None):
    authority = authority or make_authority("test")
    addresses = dict(zip(topology.names, find_free_addresses(len(topology.names)), strict=True))
    return {
        name: PeerEndpoint(
            name,
            address,
            {neighbor: addresses[neighbor] for neighbor in topology.neighbors(name)},
            Credentials(make_identity(name, authority), authority.certificate),
        )
        for name, address in addresses.items()
    }


def run_peer(options, endpoint, callbacks=(), checkpoints=None):
    spec, metrics_log = resolve_run_spec(options), MetricsLog()
    dataset = spec.load_dataset([endpoint.name])
    callbacks = [MetricsLogCallback(metrics_log), *callbacks]
    initial_state = checkpoints.load_latest() if checkpoints else None
    with Peer(spec, dataset, endpoint, "test", callbacks, checkpoints, initial_state) as peer:
        return Result.from_run_result(peer.run(), metrics_log.records)


def run_peers(**options):
    """Every peer's result, in worker order."""
    endpoints = make_endpoints(resolve_run_spec(options).topology)
    with ThreadPoolExecutor(len(endpoints)) as pool:
        return list(pool.map(lambda endpoint: run_peer(options, endpoint), endpoints.values()))
