"""From a finished execution to the answer that telemetry records."""

from collections.abc import Iterable
from operator import attrgetter

from rankplane.engine.context import Execution, Level, StepTiming
from rankplane.engine.steps.predicting import NoScoresError
from rankplane.tables.columns import named
from rankplane.telemetry.answer import Answer, NodeTime

_ran = attrgetter("ran")


def answer_of(execution: Execution, release: str, scene: str, experiment: str, user: str, ended: float) -> Answer:
    context, ranked, nodes = execution.context, execution.ranked, node_times(execution.timings)
    answer = Answer(release, scene, experiment, user, context.candidates, int(Level.DEFAULT))
    answer.error = execution.error is not None and not isinstance(execution.error, NoScoresError)
    answer.missed_deadline, answer.total_seconds = execution.missed_deadline, ended - context.arrived
    answer.nodes, answer.late_nodes, answer.request_id = nodes, list(execution.late), context.request.request_id
    answer.run_seconds = sum(map(_ran, nodes))
    if ranked:
        answer.degradation, answer.predictions = int(ranked.degradation), {**ranked.predictions, "score": ranked.scores}
        answer.positions, answer.reached = ranked.positions, ranked.reached
        answer.emptied, answer.coverage = ranked.emptied, ranked.coverage
        answer.run_seconds += ranked.helped_seconds
    if listed := ranked or execution.unscored:
        answer.order, answer.placements = listed.order or (), listed.placements
        answer.skipped_pins = listed.skipped_pins
    if execution.interleaved:
        answer.sides, answer.rival, answer.not_interleaved, answer.variant = execution.interleaved
    return answer


def node_times(timings: Iterable[StepTiming]) -> list[NodeTime]:
    times: dict[str, NodeTime] = {}
    for node, _, started, queued, ran, _ in timings:
        if earlier := times.get(node):
            started, queued, ran = earlier.started, earlier.queued + queued, earlier.ran + ran
        times[node] = named(NodeTime, (node, started, queued, ran))
    return list(times.values())
