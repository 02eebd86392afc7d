"""Orders a scene's steps into as few stages as its I/O allows, since each stage costs a hand-off between threads."""

from collections.abc import Collection, Mapping

from rankplane.engine.schedule import ComputeStep, IoStep, Schedule, Stage, Step

Needs = Mapping[Step, Collection[Step]]


def schedule_of(needs: Needs) -> Schedule:
    """`needs` has each step after those that it reads. The last reads, directly or not, all the others."""
    upstream: dict[Step, set[Step]] = {}
    for step, inputs in needs.items():
        upstream[step] = set(inputs).union(*(upstream[each] for each in inputs))
    io, last = [step for step in needs if isinstance(step, IoStep)], list(needs)[-1]
    done: set[Step] = set()
    started: set[Step] = set()
    stages = []
    while last not in done:
        starts = []
        for step in io:
            if step not in started and upstream[step] <= done | started:
                starts.append((step, [each for each in io if each in needs[step] and each not in done]))
                started.add(step)
        # Work is put off until I/O needs it, or there is enough of it to do while other I/O is under way.
        wanted = {each for step in io if step not in started for each in upstream[step]}
        unfinished = sorted((step for step in io if step in started - done), key=lambda step: step not in wanted)
        awaits = []
        while not (computes := _due(upstream, done, wanted, last)):
            awaits.append(unfinished.pop(0))
            done.add(awaits[-1])
        done.update(computes)
        stages.append(Stage(starts, awaits, computes))
    return stages


def _due(upstream: Mapping[Step, set[Step]], done: set[Step], wanted: set[Step], last: Step) -> list[ComputeStep]:
    ready = [
        step
        for step, earlier in upstream.items()
        if isinstance(step, ComputeStep) and step not in done
        if not any(isinstance(each, IoStep) for each in earlier - done)
    ]
    # Steps that lead to I/O go first and alone, so that the I/O does not wait for a heavy one.
    goals = [step for step in ready if step in wanted] or [step for step in ready if step.heavy or step is last]
    if not any(step in wanted for step in goals):
        return [step for step in ready if step in goals or any(step in upstream[goal] for goal in goals)]
    return goals
