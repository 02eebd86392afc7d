import grpc
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from rankplane.contract.report import Report
from rankplane.telemetry.answer import Coverage
from rankplane.telemetry.metrics import Metrics
from tests.support.trial import NEW, OLD, answer, outcome

STREAM = {"name": "items", "connected": True, "caught_up": False, "lag_seconds": 4, "age_seconds": 9}
PLAN = {"id": "variant", "state": "Warm", "name": "plan", "base": OLD, "cpu_percent": 12}


class Pod:
    def __init__(self):
        self.now, self.held = 1000.0, [OLD, NEW]
        self.metrics = Metrics(self.report, lambda: {"profiles": (7, 3)}, lambda: self.now)

    def report(self):
        loads = [{"id": held, "state": "Warm", "seconds": {"download": 2.5}} for held in self.held]
        fields = {"stable": self.held[0], "releases": loads, "streams": [STREAM], "experiments": [PLAN]}
        return Report(contract=1, boot="b", epoch=1, ready=True, **fields)

    def text(self):
        return b"".join(self.metrics.render_parts()).decode()

    def read(self, name, **labels):
        families = text_string_to_metric_families(self.text())
        samples = [sample for family in families for sample in family.samples if sample.name == f"rankplane_{name}"]
        return [sample.value for sample in samples if labels.items() <= sample.labels.items()]


@pytest.fixture
def pod():
    pod = Pod()
    pod.metrics.observe(answer(OLD, missing=0.5, late_nodes=["user"]))
    pod.metrics.observe(answer(OLD, scores=[np.nan, 0.3], degradation=2, missed_deadline=True))
    pod.metrics.observe(answer(NEW, error=True, degradation=3))
    pod.metrics.observe(answer(OLD, experiment="plan", run=0.5))
    pod.metrics.observe_outcome(outcome(OLD, value=2))
    pod.metrics.count_refusal(grpc.StatusCode.INVALID_ARGUMENT)
    return pod


@pytest.mark.parametrize(
    ("name", "labels", "value"),
    [
        ("requests_total", {"release": OLD, "degradation": "light_model", "experiment": ""}, 1),
        ("errors_total", {"release": NEW}, 1),
        ("late_nodes_total", {"node": "user"}, 1),
        ("node_run_seconds_sum", {"node": "ctr", "experiment": "plan"}, 0.5),
        ("node_queue_seconds_sum", {"node": "ctr", "release": NEW}, 0.001),
        ("feature_missing_total", {"feature": "city", "release": OLD}, 1),
        ("predictions_bucket", {"prediction": "score", "release": OLD, "experiment": "", "le": "0.2"}, 1),
        ("predictions_sum", {"prediction": "score", "release": OLD, "experiment": ""}, 0.7),
        ("feedback_predicted_total", {"prediction": "ctr.score"}, 0.4),
        ("feedback_value_total", {}, 2),
        ("refusals_total", {"code": "INVALID_ARGUMENT"}, 1),
        ("store_cache_hits_total", {"store": "profiles"}, 7),
        ("release_info", {"release": NEW, "role": "candidate", "state": "Warm"}, 1),
        ("release_load_seconds", {"release": OLD, "phase": "download"}, 2.5),
        ("update_lag_seconds", {"stream": "items"}, 4),
        ("experiment_cpu_percent", {"experiment": "plan"}, 12),
    ],
)
def test_a_scrape_says_what_happened(pod, name, labels, value):
    assert pod.read(name, **labels) == pytest.approx([value])


def test_histograms_count_every_request_however_many_came_between_scrapes(pod):
    for count in (1, 700):
        before = pod.read("run_seconds_bucket", scene="busy", le="0.01") or [0]
        for number in range(count):
            pod.metrics.observe(answer(scene="busy", run=0.02 if number % 2 else 0.01))
        assert pod.read("run_seconds_bucket", scene="busy", le="0.01") == [before[0] + (count + 1) // 2]
    assert pod.read("node_run_seconds_sum", scene="busy") == [pytest.approx(10.51)]


def test_a_family_with_many_samples_is_rendered_in_parts_under_one_heading(pod):
    served, features = answer(), [f"feature_{number}" for number in range(100)]
    served.coverage = [Coverage("wide", features, np.arange(100), 100)]
    pod.metrics.observe(served)
    assert pod.read("feature_missing_total", node="wide") == list(range(100))
    assert pod.text().count("# TYPE rankplane_feature_missing_total") == 1


def test_a_releases_series_go_when_it_does(pod):
    pod.held = [NEW]
    assert OLD not in pod.text()


def test_series_are_bounded_on_a_pod_that_nobody_scrapes(pod, monkeypatch):
    monkeypatch.setattr("rankplane.telemetry.metrics.MAX_AUDIENCES", 10)
    for number in range(20):
        pod.metrics.observe(answer(scene=f"scene-{number}", predictions={}))
    assert len(pod.read("errors_total")) == 10


def test_feedback_cannot_make_up_labels(pod):
    pod.metrics.observe_outcome(outcome("made-up"))
    assert "made" not in pod.text()


def test_autoscaling_gauges_follow_recent_main_traffic_however_often_they_are_read(pod):
    assert pod.read("node_latency_seconds", node="ctr") == pytest.approx([0.003])
    assert pod.read("queue_delay_seconds") == pytest.approx([0.001])
    pod.now += 31
    assert pod.read("queue_delay_seconds") == [0]
    pod.metrics.observe(answer(run=0.009))
    pod.metrics.observe(answer(scene="search", run=0.5))
    assert pod.read("node_latency_seconds", scene="feed", node="ctr") == pytest.approx([0.01])
