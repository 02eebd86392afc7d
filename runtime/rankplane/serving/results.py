"""From a finished run to the answer that telemetry records."""

from rankplane.engine.run import Level, Run
from rankplane.engine.scoring import NoScoresError
from rankplane.telemetry.answer import Answer, NodeTime


def answer_of(run: Run, release: str, scene: str, experiment: str, user: str, ended: float) -> Answer:
    scored = run.result is not None
    nodes = node_times(run)
    return Answer(
        release=release,
        scene=scene,
        experiment=experiment,
        user=user,
        candidates=run.candidates,
        degradation=int(run.degradation if scored else Level.DEFAULT),
        error=run.error is not None and not isinstance(run.error, NoScoresError),
        missed_deadline=run.missed_deadline and not scored,
        run_seconds=run.helped_seconds + sum(node.ran for node in nodes),
        total_seconds=ended - run.arrived,
        predictions={**run.predictions, "score": run.result} if run.result is not None else {},
        positions=run.positions,
        coverage=run.coverage if scored else (),
        nodes=nodes,
        late_nodes=list(run.late),
        request_id=run.request.request_id,
    )


def node_times(run: Run) -> list[NodeTime]:
    times: dict[str, NodeTime] = {}
    for node, _, started, queued, ran, _ in tuple(run.spells):
        if earlier := times.get(node):
            started, queued, ran = earlier.started, earlier.queued + queued, earlier.ran + ran
        times[node] = NodeTime(node, started, queued, ran)
    return list(times.values())
