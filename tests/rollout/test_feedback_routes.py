"""Which rankers are told to pass feedback on, and to whom."""

from benchmarks.simulation.rollouts import in_shadow
from rankplane.contract.report import Report
from rankplane_operator.rollout.release.feedback import route_feedback
from rankplane_operator.rollout.state.assignments import assignment_of, boot_assignment
from rankplane_operator.rollout.state.observed import Observed, Pod
from rankplane_operator.rollout.state.reconcile import ReconcileState


def pod(name, host, port=9000):
    report = Report(contract=1, boot=name, epoch=1, ready=True, feedback_port=port)
    return Pod(name, admin_url=f"http://{host}:9001", report=report)


def routed(record, pods, **rollout):
    observed = Observed(in_shadow().service, record, {}, pods=pods)
    record = route_feedback(ReconcileState.of(observed, 0).with_rollout(**rollout)).record
    wires = {each.name: assignment_of(each, record, boot_assignment(record)).wire() for each in pods}
    return record, {name: wire.get("feedbackTargets") for name, wire in wires.items()}


def test_feedback_goes_to_the_pods_that_ran_in_shadow_and_an_older_pod_is_never_sent_the_field():
    a, b, c, old = pod("a", "10.0.0.1"), pod("b", "[fd00::2]"), pod("c", "10.0.0.3"), pod("old", "10.0.0.4", port=0)
    record, targets = routed(in_shadow().record, [a, b, c, old], holders=["a", "b", "old"])
    both = ["10.0.0.1:9000", "[fd00::2]:9000"]
    assert targets == {"a": both[1:], "b": both[:1], "c": both, "old": None}

    # In the canary: a is silent, b has gone, and c has joined too late to hold any predictions.
    _, targets = routed(record, [Pod("a"), c, old], holders=["a", "c", "old"], shadow=0, canary=5)
    assert targets == {"a": None, "c": both[:1], "old": None}
