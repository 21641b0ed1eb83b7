import json
import re
import shutil
import subprocess
import sys

import pytest

from flower_dsgdam.errors import InputError
from flower_dsgdam.report.record import RunRecord
from flower_dsgdam.report.run import write_report
from flower_dsgdam.topology import make_topology
from tests.compatibility.stored_runs import FIXTURES

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


@pytest.fixture
def render_report(tmp_path):
    def render_report(run, workers=4):
        (tmp_path / "summary.json").write_text(json.dumps(run.summary))
        if run.metrics:
            lines = "".join(json.dumps(record) + "\n" for record in run.metrics)
            (tmp_path / "metrics.jsonl").write_text(lines)
        (tmp_path / "settings.toml").write_text("seed = 17\n")
        (tmp_path / "topology.json").write_text(make_topology("torus", workers).to_json())
        return write_report(tmp_path).read_text("utf-8")

    return render_report


def test_report_embeds_results_curves_graph_and_settings(render_report, make_run):
    run = make_run([0.5, None, 0.8991], remarks=["Rows were held out."], method={"eta": 0.125})
    page = render_report(run, workers=list("abcd"))
    for text in ("0.8991", "12 kB", "Rows were held out.", "seed = 17", "0.125", "spectral gap"):
        assert text in page
    charts = re.findall(r'alt="(.*) against steps"', page)
    assert charts == ["test AUC", "gradient norm", "consensus error"]
    assert re.findall(r'(?:src|href)="(\w+)', page) == ["data"] * 5


def test_user_text_is_parsed_as_neither_html_nor_mathtext(render_report, make_run):
    page = render_report(make_run([1, 2], r"<i>$\oops$", remarks=["<script>"], reason="<b>"))
    assert r"&lt;i&gt;$\oops$" in page
    assert not re.search("<(i|b|script)>", page)


def test_report_of_a_run_without_evaluations_has_the_reason(render_report, make_run):
    page = render_report(
        make_run([], status="failed", reason="No peer answered.", train_seconds=0.0)
    )
    assert "No peer answered." in page
    assert "before its first evaluation" in page


def test_report_of_a_partial_run_lists_the_lost_peers(render_report, make_run):
    page = render_report(make_run([0.7], status="partial", lost_peers=["worker-2"]))
    assert "Lost peers: worker-2." in page


@pytest.mark.parametrize("values", [[1, 1e308, float("inf"), float("nan")], [0, 0], [1e-320, 1]])
def test_extreme_values_are_plotted_without_a_warning(render_report, make_run, values):
    assert "distance against steps" in render_report(make_run(values, "distance", status="failed"))


def test_report_of_ten_thousand_workers_is_small(render_report, make_run):
    assert len(render_report(make_run([0.5, 0.9]), workers=10_000)) < 200_000


def test_truncated_metrics_record_is_skipped(tmp_path, make_run):
    (tmp_path / "summary.json").write_text(json.dumps(make_run([]).summary))
    (tmp_path / "metrics.jsonl").write_text('{"step": 0}\n{"step": 1')
    assert RunRecord.read(tmp_path).metrics == [{"step": 0}]


def test_records_after_a_rollback_replace_the_previous_ones():
    records = [{"step": step, "index": index} for index, step in enumerate([0, 10, 20, 30, 10, 25])]
    assert RunRecord({}, records).records_by_step == {0: records[0], 10: records[4], 25: records[5]}


def test_directory_without_a_summary_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"summary\.json"):
        write_report(tmp_path)


def test_report_command_shows_the_main_metric_of_a_stored_run_without_importing_torch(tmp_path):
    expected = {  # What release 0.1.0 shows.
        "table": "test AUC",
        "images": "test accuracy",
        "regression": "test loss",
        "custom_problem": "test loss",
    }
    directories = [shutil.copytree(FIXTURES / name, tmp_path / name) for name in expected]
    code = """
import sys
from flower_dsgdam.cli.app import app
for directory in sys.argv[1:]:
    app(["report", directory], standalone_mode=False)
sys.exit("torch" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", code, *directories], check=True)
    for name, main_metric in expected.items():
        page = (tmp_path / name / "report.html").read_text("utf-8")
        assert re.findall("<dt>(.*?)</dt>", page)[0] == main_metric
        assert re.findall('alt="(.*) against steps"', page)[0] == main_metric
