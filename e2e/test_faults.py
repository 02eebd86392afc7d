"""Three replicas under load, with their bundles in MinIO, while one thing after another breaks."""

import json
import shutil

import numpy as np
import onnx
import pytest
import yaml
from onnx import helper, numpy_helper

from e2e.cluster import (
    EXAMPLES,
    NAMESPACE,
    OPERATOR,
    OPERATOR_NAMESPACE,
    SMALL,
    UNTIL_APPROVED,
    Service,
    example,
    until,
)
from e2e.traffic import Traffic, assert_failed_only_at_a_death, bundles, failures
from rankplane.bundles.build import build_bundle
from tests.support.minio import SECRET_KEY

FATAL = 4242


@pytest.fixture(scope="module")
def fleet(cluster, store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, source in {"ctr-v1": "ctr-v1", "ctr-v2": "ctr-v2", "ctr-v3": "ctr-v1", "fatal": "ctr-v2"}.items():
        model = shutil.copytree(EXAMPLES / "shop/bundles" / source, folder / name)
        (model / "manifest.json").unlink()
        if name == "fatal":
            make_fatal(model)
        cluster.apply(build_bundle(model, name, f"{store.uri}/{name}").resource)
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "store"}, "stringData": store.environment}
    rollout = UNTIL_APPROVED | {"lease": "6s"}
    service = example("shop.yaml", replicas=3, rollout=rollout, storage={"secretRef": {"name": "store"}}, **SMALL)
    cluster.apply(secret, service | {"metadata": {"name": "fleet"}})
    running = Service(cluster, "fleet")
    running.wait_until_settled()
    return running


@pytest.fixture(scope="module")
def traffic(cluster, fleet):
    with Traffic(cluster, fleet.headless, fields={"context": {"code": {"number": FATAL}}}) as running:
        yield running


def make_fatal(folder):
    """The model passes every trial, and fills all memory on a request whose `code` is FATAL."""
    model = onnx.load(folder / "model.onnx")
    graph, score = model.graph, model.graph.output[0].name
    for node in graph.node:
        node.output[:] = ["harmless" if name == score else name for name in node.output]
    constants = {"fatal": np.float32(FATAL), "huge": np.array([1 << 29]), "one": np.array([1]), "zero": np.float32(0)}
    graph.initializer.extend(numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items())
    graph.input.append(helper.make_tensor_value_info("code", onnx.TensorProto.FLOAT, ["rows", 1]))
    graph.node.extend(
        [
            helper.make_node("ReduceMax", ["code"], ["highest"], keepdims=0),
            helper.make_node("Equal", ["highest", "fatal"], ["is_fatal"]),
            helper.make_node("Where", ["is_fatal", "huge", "one"], ["size"]),
            helper.make_node("Expand", ["zero", "size"], ["zeros"]),
            helper.make_node("ReduceSum", ["zeros"], ["nothing"], keepdims=0),
            helper.make_node("Add", ["harmless", "nothing"], [score]),
        ]
    )
    onnx.save(model, folder / "model.onnx")
    features = yaml.safe_load((folder / "features.yaml").read_text())
    features["features"].append({"name": "code", "op": "identity", "input": "request.code", "default": 0})
    (folder / "features.yaml").write_text(yaml.safe_dump(features))


def gets(bundle):
    return lambda call: call.bundles == [bundle]


def wait_for_canary(fleet, pods):
    def is_on_all(status):
        return status.phase == "Paused" and [pod.candidate for pod in status.pods] == ["Warm"] * pods

    return fleet.wait_for(is_on_all, f"the canary to wait for approval on {pods} pods")


def test_users_return_to_stable_while_the_operator_is_dead_and_the_rollout_resumes(cluster, fleet, traffic):
    fleet.release("ctr-v2")
    before = wait_for_canary(fleet, 3).rollout
    traffic.wait_for(gets("ctr-v2"), "the canary's users")

    # The quota holds its replacement back.
    (operator,) = cluster.operators()
    cluster.kubectl("create", "quota", "no-pods", "--hard=pods=0", namespace=OPERATOR_NAMESPACE)
    cluster.kubectl("wait", "--for=jsonpath={.status.hard.pods}=0", "quota/no-pods", namespace=OPERATOR_NAMESPACE)
    cluster.kill(operator, namespace=OPERATOR_NAMESPACE)
    traffic.wait_for(gets("ctr-v1"), "the lease to lapse", in_a_row=40)

    # Even a forced deletion lets it give up its Lease. With a node's death, the Lease would stay as it was.
    held = json.dumps({"spec": {"holderIdentity": operator, "leaseDurationSeconds": 3}})
    cluster.kubectl("patch", "lease", OPERATOR, "--type=merge", "--patch", held, namespace=OPERATOR_NAMESPACE)
    cluster.kubectl("delete", "quota", "no-pods", namespace=OPERATOR_NAMESPACE)
    traffic.wait_for(gets("ctr-v2"), "the canary to resume")
    after = wait_for_canary(fleet, 3).rollout
    assert (after.release, after.attempt, after.step) == (before.release, before.attempt, before.step)
    assert not failures(traffic.take())


def test_a_killed_pod_and_a_scale_up_join_the_canary_which_is_then_approved(cluster, fleet, traffic):
    victim, *_ = fleet.restarts()
    cluster.kill(victim)
    cluster.kubectl("scale", "rankservice", "fleet", "--replicas=4")
    assert victim not in [pod.name for pod in wait_for_canary(fleet, 4).pods]
    assert_failed_only_at_a_death(traffic.take())

    fleet.run("approve")
    status = fleet.wait_for_phase("Ready")
    assert (status.stable.name, status.stable.pods, status.history[0].attempt) == ("ctr-v2", 4, 2)
    assert "approve" in status.history[0].steered[0]
    cluster.kubectl("scale", "rankservice", "fleet", "--replicas=3")
    fleet.wait_for(lambda status: status.replicas == 3, "a pod to go")
    assert not failures(traffic.take())


def test_deleting_the_stable_bundle_changes_nothing_that_serves(cluster, fleet, traffic):
    cluster.kubectl("delete", "modelbundle", "ctr-v2")
    assert fleet.wait_for_message("ModelBundle ctr-v2 has been deleted").phase == "Ready"
    assert bundles(traffic.next(20)) == {"ctr-v2"}
    assert not failures(traffic.take())


def test_a_release_waits_for_the_object_store_and_goes_on_when_it_is_back(cluster, fleet, store, traffic):
    store.stop()
    fleet.release("ctr-v3")
    status = fleet.wait_for_message("will try again")
    assert (status.phase, status.condition("Serving").status) == ("Progressing", "True")
    assert bundles(traffic.next(20)) == {"ctr-v2"}
    assert SECRET_KEY not in cluster.evidence()

    store.start()
    traffic.wait_for(gets("ctr-v3"), "the canary's users")
    fleet.run("abort")
    assert fleet.wait_for_phase("RolledBack").history[0].outcome == "Aborted"
    traffic.wait_for(gets("ctr-v2"), "everyone to be back on stable", in_a_row=40)
    assert not failures(traffic.take())


def test_a_model_that_crashes_its_process_is_rejected_after_one_restart(fleet, traffic):
    fleet.edit(rollout={"steps": [{"shadow": 50, "pods": 1}, {"approval": True}]})
    fleet.release("fatal")
    status = fleet.wait_for(lambda status: status.history[0].name == "fatal", "the rollout to end")
    assert (status.phase, status.stable.name) == ("RolledBack", "ctr-v2")
    assert "crashed" in status.history[0].message

    fleet.release("ctr-v2")
    assert fleet.wait_until_settled().stable.pods == 3
    assert sorted(fleet.restarts().values()) == [0, 0, 1]
    calls = traffic.take()
    assert "fatal" not in bundles(calls)
    # The pod restarts at the same address, and refuses a caller that is back before DNS has dropped it.
    assert_failed_only_at_a_death([call for call in calls if "this pod is not ready" not in call.details])


def test_new_values_for_the_chart_restart_no_ranker(cluster, fleet, traffic):
    pods, events, (earlier,) = fleet.restarts(), fleet.events(), cluster.operators()
    template = cluster.get("deployment", "fleet")["spec"]["template"]
    # A pull secret is one of the things that a new operator would write into a new pod template.
    cluster.install("image.pullSecrets={unused}", "operator.replicas=2", f"namespaces={{{NAMESPACE}}}")
    until(lambda: cluster.leader() not in (None, earlier), "a new operator to take the Lease")
    fleet.edit(rollout={"holdback": 6})
    fleet.wait_for_phase("Ready")

    assert cluster.get("deployment", "fleet")["spec"]["template"] == template
    assert (fleet.restarts(), fleet.events()) == (pods, events)
    assert not failures(traffic.take())


def test_the_standby_takes_over_and_a_rolling_update_fails_no_request(cluster, fleet, traffic):
    old, leader = fleet.restarts(), cluster.leader()
    until(lambda: len(cluster.operators()) == 2, "the earlier operator to go")
    (standby,) = set(cluster.operators()) - {leader}
    assert [cluster.metrics(name)["rankplane_operator_leader"] for name in (leader, standby)] == [1, 0]
    cluster.kubectl("delete", "pod", leader, "--wait=false", namespace=OPERATOR_NAMESPACE)

    with Traffic(cluster, fleet.target) as through_cluster_ip:
        fleet.edit(memory="800Mi")
        selector = "--selector=rankplane.dev/service=fleet"
        until(lambda: not old.keys() & {pod["metadata"]["name"] for pod in cluster.get("pods", selector)}, "new pods")
        # They booted the stable release, whose ModelBundle is gone.
        assert fleet.wait_until_settled().stable.pods == 3
        through_cluster_ip.next(20)
    assert not failures(traffic.take() + through_cluster_ip.take())
