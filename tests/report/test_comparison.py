import pytest

from flower_dsgdam.errors import InputError
from flower_dsgdam.report.comparison import write_comparison

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
DIVERGED = {"status": "failed", "failure_kind": "diverged", "reason": "The norms grew."}


def test_comparison_writes_four_figures_and_embeds_them_in_the_report(tmp_path, make_run):
    markup = r"_$\oops$ <b>"
    panels = {
        markup: {"stable": [make_run([0.5, 0.9])], markup: [make_run([0.5, -1e300], **DIVERGED)]},
        "quadratic": {"stable": [make_run([1, 1e-3], "distance"), make_run([1, 0], "distance")]},
        "no results": {markup: [make_run([], status="failed")], "empty": []},
    }
    annotations = {("quadratic", "stable"): "step-size = 0.1"}
    page = write_comparison(tmp_path, "A & B", panels, None, annotations).read_text("utf-8")
    names = {path.stem for path in tmp_path.glob("*.png")}
    assert names == {"steps", "gradients", "bytes", "seconds"}
    assert page.count('src="data:image/png') == 4
    for text in ("A &amp; B", "final test AUC", "final distance", "1 failed", "steps to 1e-6"):
        assert text in page
    assert '"badge diverged">1 of 1 diverged' in page
    assert page.count("step-size = 0.1") == 1
    assert "<b>" not in page


def test_unknown_metric_error_suggests_the_closest_name(tmp_path, make_run):
    with pytest.raises(InputError, match=r"metric .* 'test-auc'; did you mean 'test_auc'"):
        write_comparison(tmp_path, "", {"panel": {"curve": [make_run([0.5])]}}, "test-auc")
