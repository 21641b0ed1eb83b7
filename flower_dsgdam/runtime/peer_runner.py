"""Runs a peer that has its own process, bundle and run directory."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from flower_dsgdam.config.options import resolve_paths
from flower_dsgdam.config.stored_options import migrate_options, reject_markers
from flower_dsgdam.data import BUILTIN_DATASETS
from flower_dsgdam.distributed.backends.grpc.backend import PeerEndpoint
from flower_dsgdam.runtime.bundle import Bundle
from flower_dsgdam.runtime.lifecycle import ActiveRun
from flower_dsgdam.runtime.peer import Peer
from flower_dsgdam.signals import handle_stop_signals
from flower_dsgdam.training.callbacks import Callback, MetricsLogCallback
from flower_dsgdam.training.run_spec import RunSpec, resolve_run_spec

LOCAL_PATH_OPTIONS = ("data", "test", "init")
"""Options whose path is on each peer's own host. A relative one is relative to the bundle."""


def get_local_paths(options: Mapping[str, Any]) -> dict[str, str]:
    paths = {key: options[key] for key in LOCAL_PATH_OPTIONS if key in options}
    return {key: path for key, path in paths.items() if path not in BUILTIN_DATASETS}


def load_bundle_spec(bundle: Bundle, bundle_directory: Path) -> RunSpec:
    stored = migrate_options(bundle.peer.options) | {"topology": bundle.topology}
    reject_markers(stored)
    paths = {
        key: str(bundle_directory.absolute() / path)
        for key, path in get_local_paths(stored).items()
    }
    options = resolve_paths(stored, bundle_directory) | paths
    return resolve_run_spec(options, data_is_local=bundle.peer.data_is_local)


@contextmanager
def open_peer(
    spec: RunSpec, bundle: Bundle, run: ActiveRun, callbacks: Sequence[Callback] = ()
) -> Iterator[Peer]:
    """A peer that stops on a signal. It always resumes from the latest checkpoint of `run`."""
    peer_file = bundle.peer
    checkpoints = run.create_checkpoint_manager(spec.config.checkpoint_every)
    assert run.directory is not None
    assert checkpoints is not None
    run.directory.write_pid()
    peer = Peer(
        spec,
        spec.load_dataset([peer_file.name]),
        PeerEndpoint(
            peer_file.name, peer_file.bind_address, peer_file.addresses, bundle.credentials
        ),
        run_id=peer_file.run_id,
        callbacks=[MetricsLogCallback(run.metrics_log), *callbacks],
        checkpoints=checkpoints,
        initial_state=checkpoints.load_latest(),
    )
    with handle_stop_signals(peer.stop), peer:
        run.write_config(spec.compute_fingerprint(), spec.topology, spec.problem.metric_specs)
        yield peer
