import pytest

from flower_dsgdam import simulate
from flower_dsgdam.storage.run_directory import RunDirectory
from flower_dsgdam.training import sync_point


def test_chunked_reduction_matches_single_reduction(monkeypatch, tmp_path):
    def run_and_read_metrics(name):
        simulate(data="digits", workers=3, steps=20, eval_every=10, out=tmp_path / name)
        return [
            record | {"seconds": 0}
            for record in RunDirectory(tmp_path / name).open_metrics_log().records
        ]

    expected = run_and_read_metrics("single")
    monkeypatch.setattr(sync_point, "REDUCE_CHUNK_SIZE", 16)
    assert run_and_read_metrics("chunked") == [
        pytest.approx(record, rel=1e-5) for record in expected
    ]
