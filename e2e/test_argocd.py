"""Argo CD installs the chart and the examples. From then on only commits and its actions change anything."""

import json
import shutil
import time

import pytest
import yaml

from e2e.argocd import ArgoCD
from e2e.cluster import (
    CALM_GATES,
    CHART,
    EXAMPLES,
    NAMESPACE,
    OPERATOR,
    OPERATOR_NAMESPACE,
    ROOT,
    SMALL,
    Service,
    example,
    require_own_node,
    until,
)
from e2e.traffic import Traffic, bundles, failures

PLAN = ("ExperimentPlan", "recent-items")
SHADOW, APPROVAL = [{"shadow": 100}], [{"approval": True}]


@pytest.fixture(scope="module")
def argo(empty, tmp_path_factory):
    require_own_node()
    with ArgoCD(empty, tmp_path_factory.mktemp("argocd")).running() as argo:
        shutil.copytree(CHART, argo.repository / "charts/rankplane")
        (argo.repository / "shop").mkdir()
        for file in EXAMPLES.glob("*.yaml"):
            shutil.copy(file, argo.repository / "shop")
        argo.git("add", ".")
        argo.git("commit", "-m", "Begin")
        repository, _, tag = empty.image.rpartition(":")
        values = {"image": {"repository": repository, "tag": tag}, "operator": {"pollSeconds": 1}}
        argo.add_application("operator.yaml", OPERATOR_NAMESPACE, helm={"valuesObject": values})
        argo.wait_until_synced("rankplane")
        argo.add_application("application.yaml", NAMESPACE)
        argo.wait_until_synced()
        yield argo
    argo.kubectl("delete", "applications", "--all", "--wait=false")
    empty.clear()
    made = empty.helm("template", "rankplane", CHART).stdout
    empty.kubectl("delete", "-f", "-", input=made, namespace=OPERATOR_NAMESPACE)


@pytest.fixture(scope="module")
def shop(argo):
    return Service(argo.cluster, "shop")


@pytest.fixture(scope="class")
def traffic(shop):
    shop.wait_until_settled()
    with Traffic(shop.cluster, shop.target) as running:
        yield running


def commit(argo, files, wait=True):
    """`files` gives each file's text, or None to remove it."""
    for name, text in files.items():
        path = argo.repository / "shop" / name
        path.unlink() if text is None else path.write_text(text)
    argo.git("add", ".")
    argo.git("commit", "-m", "Change")
    argo.announce()
    if wait:
        argo.wait_until_synced()


def revert(argo, wait=True):
    argo.git("revert", "--no-edit", "HEAD")
    argo.announce()
    if wait:
        argo.wait_until_synced()


def serving(bundle, steps=SHADOW, coefficient=None, **spec):
    service = example("shop.yaml", rollout={"steps": steps, "rollbackWindow": "0s", "gates": CALM_GATES}, **spec)
    calibration = {"calibration": {"coefficient": coefficient}} if coefficient else {}
    service["spec"]["scenes"][0]["nodes"][-1]["model"] = {"bundle": bundle, **calibration}
    return {"shop.yaml": yaml.safe_dump(service)}


def assert_shown_soon(argo, shop, text):
    """The health is Progressing before and after, and Argo CD by itself would wait for its resync."""
    shop.wait_for_message(text)
    began = time.monotonic()
    argo.wait_for("Progressing", saying=text)
    seconds = time.monotonic() - began
    print(f'Argo CD showed "{text}" after {seconds:.1f} s')
    assert seconds < 30


def test_the_chart_and_the_examples_become_healthy(argo):
    argo.wait_for("Healthy", saying="ctr-v1 serves on 1/1 pods")
    argo.wait_for("Healthy", "ModelBundle", "ctr-light", saying="No service uses it")
    until(lambda: {argo.status(name)["health"]["status"] for name in ("rankplane", "shop")} == {"Healthy"}, "both")
    assert argo.offered() == set()


class TestUnderLoad:
    def test_a_commit_is_promoted(self, argo, traffic):
        commit(argo, serving("ctr-v2"))
        argo.wait_for("Healthy", saying="ctr-v2 serves")
        assert argo.offered() == {"rollback"}

    def test_a_bad_model_is_degraded_and_in_sync_until_it_is_reverted(self, argo):
        commit(argo, serving("ctr-doubled"))
        argo.wait_for("Degraded", saying="× the mean")
        argo.wait_for("Degraded", "ModelBundle", "ctr-doubled", saying="rejected")
        assert (argo.status()["sync"]["status"], argo.offered()) == ("Synced", {"retry", "rollback"})
        revert(argo)
        argo.wait_for("Healthy", saying="ctr-v2 serves")

    @pytest.mark.two_nodes
    def test_each_action_steers_a_rollout(self, argo, shop):
        commit(argo, serving("ctr-light", APPROVAL))
        argo.wait_for("Suspended", saying="rankplane approve")
        assert argo.offered() == {"approve", "abort"}
        argo.act("abort")
        argo.wait_for("Degraded", saying="abort by argocd")
        argo.act("retry")
        argo.wait_for("Suspended")
        argo.act("approve")
        argo.wait_for("Healthy", saying="ctr-light serves")
        assert shop.wait_for_phase("Ready").history[0].steered == ["retry by argocd", "approve by argocd"]
        argo.act("rollback")
        argo.wait_for("Degraded", saying="rollback by argocd")
        revert(argo)
        argo.wait_for("Healthy", saying="ctr-v2 serves")

    @pytest.mark.two_nodes
    def test_an_experiment_is_suspended_resumed_and_pruned(self, argo, traffic):
        commit(argo, {f"experiment-{file.name}": file.read_text() for file in EXAMPLES.glob("experiment/*.yaml")})
        for action, before in (("suspend", "Healthy"), ("resume", "Suspended")):
            argo.wait_for(before, *PLAN)
            assert argo.offered(*PLAN) == {action}
            argo.act(action, *PLAN)
        argo.wait_for("Healthy", *PLAN)
        traffic.wait_for(lambda call: call.experiment, "the experiment's users")
        revert(argo)
        assert not argo.cluster.get("experimentplans")

    @pytest.mark.two_nodes
    def test_a_misspelt_field_is_refused_and_the_revert_does_not_wait(self, argo):
        before = argo.cluster.get("rankservice", "shop")["spec"]
        commit(argo, {"shop.yaml": serving("ctr-v2")["shop.yaml"].replace("rollout:", "rolout:")}, wait=False)
        until(lambda: "rolout: field not declared" in json.dumps(argo.status()), "the refusal")
        assert argo.cluster.get("rankservice", "shop")["spec"] == before
        revert(argo)

    @pytest.mark.two_nodes
    def test_a_missing_bundle_is_awaited_and_a_refused_plan_is_degraded(self, argo, shop):
        plan = example("experiment/plan.yaml", scene="nowhere", nodes=[{"name": "ctr", "model": {"bundle": "ctr-v1"}}])
        commit(argo, serving("not-yet") | {"plan.yaml": yaml.safe_dump(plan)})
        assert_shown_soon(argo, shop, "not-yet")
        argo.wait_for("Degraded", *PLAN, saying="nowhere")
        revert(argo)

    @pytest.mark.two_nodes
    def test_the_message_about_a_mistyped_image_does_not_wait_for_a_resync(self, argo, shop):
        commit(argo, serving("ctr-v2", image="localhost/rankplane:mistyped", **SMALL))
        assert_shown_soon(argo, shop, "Image")
        revert(argo)
        argo.wait_for("Healthy")

    @pytest.mark.two_nodes
    def test_a_revert_behind_a_later_wave_goes_ahead_once_the_sync_is_ended(self, argo, shop):
        metadata = {"name": "later", "annotations": {"argocd.argoproj.io/sync-wave": "1"}}
        later = {"later.yaml": yaml.safe_dump({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata})}
        commit(argo, serving("ctr-v2", APPROVAL, coefficient=1.01) | later, wait=False)
        argo.wait_for("Suspended")
        revert(argo, wait=False)
        until(lambda: argo.status()["sync"]["revision"] == argo.git("rev-parse", "HEAD"), "the revert to be seen")
        assert (argo.status()["operationState"]["phase"], argo.health()[0]) == ("Running", "Suspended")
        began = argo.status()["operationState"]["startedAt"]

        def has_ended():
            """It is asked again for as long as the same sync is running."""
            operation = argo.status()["operationState"]
            print("The sync is", operation["phase"], operation.get("message"))
            if (operation["phase"], operation["startedAt"]) == ("Running", began):
                argo.cli("app", "terminate-op", "shop")
            return operation["startedAt"] != began

        until(has_ended, "the next sync to begin")
        argo.wait_until_synced()
        argo.wait_for("Healthy", saying="ctr-v2 serves")

    @pytest.mark.two_nodes
    def test_after_ten_attempts_describe_shows_a_short_status(self, argo, shop):
        commit(argo, serving("ctr-doubled"))
        while (attempt := shop.wait_for_phase("RolledBack").history[0].attempt) < 10:
            argo.act("retry")
            shop.wait_for(lambda status, attempt=attempt: status.history[0].attempt > attempt, "another attempt")
        described = argo.cluster.kubectl("describe", "rankservice", "shop").stdout
        status, _, events = described.partition("\nStatus:")[2].partition("\nEvents:")
        whole, status, events = (len(text.splitlines()) for text in (described, status, events))
        print(f"kubectl describe has {whole} lines: {status} of status and {events} of events")
        assert status < 150 and events < 25 and "(x" in described
        revert(argo)

    def test_no_call_failed_or_met_the_bad_model(self, traffic):
        calls = traffic.take()
        assert (failures(calls), "ctr-doubled" in bundles(calls)) == ([], False)


def test_an_outage_is_degraded_even_in_a_pause(argo, shop):
    commit(argo, serving("ctr-v2", APPROVAL, coefficient=1.02))
    argo.wait_for("Suspended")
    argo.cluster.kubectl("cordon", "node1")
    try:
        argo.cluster.kill(*shop.restarts())
        argo.wait_for("Degraded", saying="OUTAGE")
        assert shop.wait_for_message("OUTAGE").phase != "Degraded"
    finally:
        argo.cluster.kubectl("uncordon", "node1")
    revert(argo)


def assert_still_rolled_back(argo, shop):
    argo.wait_for("Degraded", saying="× the mean")
    assert shop.wait_for(lambda status: status.stable.pods == 1, "the stable release").stable.name == "ctr-v2"


@pytest.mark.two_nodes
def test_an_application_that_is_deleted_and_applied_again_keeps_the_rejection(argo, shop):
    commit(argo, serving("ctr-doubled"))
    assert_still_rolled_back(argo, shop)
    (pod,) = shop.restarts()
    argo.cli("app", "delete", "shop", "--yes")
    until(lambda: not shop.pods(), "the pod to be deleted")
    argo.cluster.kill(pod)
    until(lambda: argo.kubectl("get", "application", "shop", check=False).returncode, "the Application to go")
    assert not argo.cluster.get("rankservices")
    argo.add_application("application.yaml", NAMESPACE)
    argo.wait_until_synced()
    assert_still_rolled_back(argo, shop)
    assert "RecordTakenUp" in shop.events()


@pytest.mark.two_nodes
def test_the_operator_and_the_rejection_outlast_a_deleted_crd(argo, shop):
    def operator(*arguments):
        return argo.cluster.kubectl(*arguments, namespace=OPERATOR_NAMESPACE).stdout

    (pod,) = shop.restarts()
    argo.cli("app", "set", "rankplane", "--sync-policy=none")
    argo.cluster.kubectl("delete", "crd", "rankservices.rankplane.dev")
    until(lambda: "lacks the CRD" in operator("logs", f"deployment/{OPERATOR}"), "the operator to say what it awaits")
    argo.cluster.kubectl("apply", "-f", ROOT / "crds")
    argo.announce()
    until(lambda: argo.cluster.kubectl("get", "rankservice", "shop", check=False).returncode == 0, "the service")
    argo.cluster.kubectl("delete", "pod", pod, "--force", "--grace-period=0", "--ignore-not-found")
    assert_still_rolled_back(argo, shop)
    commit(argo, serving("ctr-v2"))
    argo.wait_for("Healthy", saying="ctr-v2 serves")
    assert operator("get", "pods", "-o", "jsonpath={..restartCount}") == "0"
