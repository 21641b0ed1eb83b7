"""Peers reject each other if they would train different models."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from flower_dsgdam import AUC, InputError, launch
from flower_dsgdam.config.options import read_toml
from flower_dsgdam.runtime.bundle import Bundle, PeerFile
from flower_dsgdam.runtime.peer_runner import load_bundle_spec
from flower_dsgdam.training.run_spec import resolve_run_spec
from tests.support.peers import make_endpoints, run_peer

OPTIONS = {"workers": 2, "steps": 2}


@pytest.mark.parametrize(
    ("first", "second", "key"),
    [
        ({"positive": "8"}, {"positive": "3"}, "positive"),
        ({}, {"partition": "label"}, "partition"),
        ({}, {"problem": AUC(regularization=0.5)}, "regularization"),
    ],
)
def test_peers_name_the_option_that_differs(first, second, key):
    endpoints = make_endpoints(resolve_run_spec(OPTIONS).topology).values()
    with ThreadPoolExecutor(2) as pool:
        futures = [
            pool.submit(run_peer, OPTIONS | options, endpoint)
            for options, endpoint in zip((first, second), endpoints, strict=True)
        ]
    for future in futures:
        with pytest.raises(InputError, match=f"{key} is .* but"):
            future.result()


def test_handshake_ignores_per_host_options_and_how_a_value_was_given():
    first = OPTIONS | {"data": "/a.csv", "test": "/b.csv", "device": "cuda", "regularization": "1"}
    second = OPTIONS | {"data": torch.zeros(4, 2), "problem": AUC("linear", 1), "start_timeout": 1}
    configs = [resolve_run_spec(options).get_handshake_config("run") for options in (first, second)]
    assert configs[0] == configs[1]


def test_restarted_peer_of_a_launch_rejects_missing_objects(tmp_path):
    inputs = torch.arange(40.0)[:, None]
    result = launch(**OPTIONS, data=(inputs, inputs[:, 0] > 20), out=tmp_path)
    assert result.summary["status"] == "complete"
    directory = tmp_path / "peers/worker-0"
    peer_file = PeerFile.from_stored(read_toml(directory / "peer.toml"))
    bundle = Bundle(peer_file, resolve_run_spec(OPTIONS).topology, credentials=None)
    with pytest.raises(InputError, match="pass data again"):
        load_bundle_spec(bundle, directory)
