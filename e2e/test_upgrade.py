"""The last release is installed, makes history, and is upgraded under load in the middle of a rollout.

`old` runs that release's pods, and `new` today's, so each operator meets both.
"""

import json
import os
from importlib.metadata import version

import pytest

from e2e.cluster import EXAMPLES, SMALL, UNTIL_APPROVED, Service, example, until
from e2e.traffic import Traffic, bundles, failures

ROLLOUT = UNTIL_APPROVED | {"steps": [{"canary": 50}, {"approval": True}, {"canary": 60}], "lease": "3m"}


@pytest.fixture(scope="module")
def earlier_image():
    if "E2E_EARLIER_IMAGE" not in os.environ:
        pytest.skip("There is no image of the last release. docs/contributing.md says when one is built.")
    return os.environ["E2E_EARLIER_IMAGE"]


@pytest.fixture(scope="module")
def cluster(empty, earlier_image):
    empty.install(chart=os.environ["E2E_EARLIER_CHART"], image=earlier_image)
    yield empty
    empty.clear()


@pytest.fixture(scope="module")
def services(cluster):
    cluster.kubectl("apply", "-f", EXAMPLES / "bundles.yaml")
    for name, spec in {"old": {}, "new": {"image": cluster.image}}.items():
        cluster.apply(example("shop.yaml", rollout=ROLLOUT, **SMALL, **spec) | {"metadata": {"name": name}})
    return Service(cluster, "old"), Service(cluster, "new")


@pytest.fixture(scope="module")
def traffic(cluster, services):
    for service in services:
        service.wait_until_settled()
    with Traffic(cluster, *(service.target for service in services), rate=100) as running:
        yield running


def history(service):
    return json.loads(service.run("history", "-o", "json").stdout)


def outcome(service, attempt):
    return (
        service.wait_for(lambda status: status.history[0].attempt == attempt, "the rollout to end").history[0].outcome
    )


def test_the_last_release_makes_history(services, traffic):
    for service in services:
        service.release("ctr-doubled")
    assert [outcome(service, 2) for service in services] == ["RolledBack"] * 2
    for service in services:
        service.release("ctr-v2")
    for service in services:
        service.wait_for_message("(approval)")
    traffic.wait_for(lambda call: call.bundles == ["ctr-v2"], "the canary's users")
    assert not failures(traffic.take())


def test_an_upgrade_in_mid_rollout_loses_nothing_and_restarts_no_ranker(cluster, services, traffic):
    def kept(service):
        rollout = service.wait_for_phase("Paused").rollout
        return service.restarts(), history(service), rollout.release, rollout.attempt, rollout.step, rollout.canary

    before = [kept(service) for service in services]
    cluster.install()
    versions = [
        service.wait_for(lambda status: status.pods[0].version, "versions").pods[0].version for service in services
    ]
    assert versions == ["0.1.0", version("rankplane")]
    assert [kept(service) for service in services] == before
    assert "SERVING" in cluster.kubectl("get", "rankservices").stdout
    assert "ownerReferences" not in cluster.get("configmap", "old-record")["metadata"]

    for service in services:
        service.run("approve")
    assert [outcome(service, 3) for service in services] == ["Promoted"] * 2
    assert not failures(traffic.take())


def test_what_the_last_release_rejected_stays_rejected(services, traffic):
    old, _ = services
    old.release("ctr-doubled")
    assert old.wait_for_phase("RolledBack").steering == "3/0"
    old.release("ctr-v2")
    assert "ctr-doubled" not in bundles(traffic.take())


def test_the_new_operator_replaces_old_rankers_and_can_start_them(cluster, earlier_image, services, traffic):
    old, new = services
    (forerunner,) = old.restarts()
    # Any change of shape brings the operator's image. This one is also what OpenShift would do.
    old.edit(
        podTemplate={"spec": {"securityContext": {"runAsUser": 1000710000, "runAsGroup": 0, "fsGroup": 1000710000}}}
    )
    new.edit(image=earlier_image)
    for service, wanted in ((old, version("rankplane")), (new, "0.1.0")):
        status = service.wait_for(
            lambda status, wanted=wanted: [pod.version for pod in status.pods] == [wanted], wanted
        )
        assert (status.stable.name, service.events().count("ImageChanged")) == ("ctr-v2", 1)
    until(lambda: cluster.kubectl("get", "pod", forerunner, check=False).returncode, "the old ranker to go")
    assert bundles(traffic.next(20)) == {"ctr-v2"}
    assert not failures(traffic.take())
