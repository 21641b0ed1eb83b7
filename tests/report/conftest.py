import pytest

from flower_dsgdam.report.record import RunRecord

SUMMARY = {
    "format": 1,
    "status": "complete",
    "reason": None,
    "stopped": False,
    "algorithm": "dsgda",
    "problem": "auc",
    "steps": 30,
    "workers": 4,
    "lost_peers": [],
    "returned_peers": {},
    "regroups": 0,
    "train_seconds": 4.12,
    "gradients": 300,
    "exchanges": 30,
    "bytes_sent": 12_000,
    "remarks": [],
}


@pytest.fixture
def make_run():
    """A factory of runs that record `values` for one metric, every ten steps."""

    def make_run(values, metric_name="test_auc", metric_specs=(), **summary_overrides):
        records = [
            {
                "step": 10 * index,
                "seconds": 0.5 * index,
                "gradients": 100 * index,
                "bytes_sent": 4000 * index,
                "consensus_error": 0.01 * index,
                "gradient_norm": 1 / (1 + index),
                metric_name: value,
            }
            for index, value in enumerate(values)
        ]
        final_metrics = {metric_name: values[-1]} if values else {}
        return RunRecord(SUMMARY | final_metrics | summary_overrides, records, metric_specs)

    return make_run
