import pytest

from flower_dsgdam.metrics.specs import MetricSpec
from flower_dsgdam.report.metrics import format_main_metrics, select_metric


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["custom", "distance", "test_accuracy", "test_auc"], "test_auc"),
        (["custom", "distance", "worst_class_accuracy", "test_accuracy"], "test_accuracy"),
        (["custom", "distance"], "distance"),
        (["test_loss", "robust_loss"], "test_loss"),
        ([], "gradient_norm"),
    ],
)
def test_main_metric_without_declarations_follows_the_default_order(names, expected):
    record = dict.fromkeys(["step", "consensus_error", "gradient_norm", *names], 1.0)
    assert select_metric([record]).name == expected


def test_declarations_determine_the_order_and_the_number_format():
    specs = [MetricSpec("absent", "minimize"), MetricSpec("recall", "maximize", "unit-interval")]
    record = {"custom": 0.5, "test_auc": 0.5, "recall": 0.5}
    assert select_metric([record], None, specs) is specs[1]
    assert format_main_metrics(record, specs) == ["recall 0.5000", "test AUC 0.5000", "custom 0.5"]
