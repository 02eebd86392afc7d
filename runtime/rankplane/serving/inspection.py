"""Looks inside a finished run, for the dump and for `explain`. Features are computed again, off the request's path."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from google.protobuf import json_format

from rankplane.columns import Scope
from rankplane.compiler.scenes.scene import CompiledScene
from rankplane.contract.ranker_pb2 import Provenance, RankResponse
from rankplane.engine.run import Run
from rankplane.engine.scoring import Scoring
from rankplane.engine.selecting import as_list
from rankplane.telemetry.dump_format import DumpRecord


def dump_records(run: Run, scene: CompiledScene, provenance: Provenance) -> Iterator[DumpRecord]:
    """One for each model node."""
    if run.result is None or not len(run.rows):
        return
    blueprint = scene.blueprint
    for node, main in blueprint.models.items():
        scoring: Scoring = run.slots[node]
        scorer = scoring.model.scorer
        use = main if scorer.plan is main.plan else blueprint.lights[node]
        items = scene.resources.items.take(run.rows, scorer.plan.fields.get("item", []))
        columns = {**run.columns, "item": dict(zip(items.schema.names, items.columns, strict=True))}
        request_fields: dict[str, object] = {}
        row_fields: dict[str, Any] = {}
        for source, names in scorer.plan.fields.items():
            once = blueprint.sources[source].scope is Scope.REQUEST
            for name in names:
                if (value := (run.values if once else columns)[source].get(name)) is not None:
                    (request_fields if once else row_fields)[f"{source}.{name}"] = value
        yield DumpRecord(
            request=run.request,
            provenance=provenance,
            node=node,
            feature_version=use.bundle.features.version,
            positions=np.arange(len(run.rows)) if run.positions is None else run.positions,
            request_fields=request_fields,
            row_fields=row_fields,
            features=scorer.plan.named(scorer.inputs(scoring.started.features, run.rows, scoring.model.values(run))),
            predictions={**run.predictions, "score": run.result},
            field_types=scorer.plan.field_types,
        )


def explanation(run: Run, scene: CompiledScene, response: RankResponse) -> dict[str, Any]:
    """Under `models`, every list has a value for each of `positions`."""
    stages: dict[tuple[str, str], dict[str, Any]] = {}
    for spell in run.spells:
        blank = {"node": spell.node, "stage": spell.stage, "startedMs": 1000 * spell.started, "queuedMs": 0, "ranMs": 0}
        stage = stages.setdefault((spell.node, spell.stage), blank)
        stage["queuedMs"] += 1000 * spell.queued
        stage["ranMs"] += 1000 * spell.ran
    models = {
        record.node: {
            "bundle": response.provenance.bundles[record.node],
            "positions": record.positions.tolist(),
            "requestFields": dict(record.request_fields),
            "fields": {name: as_list(column) for name, column in record.row_fields.items()},
            "features": {name: as_list(column) for name, column in record.features.items()},
            "outputs": {name: as_list(column) for name, column in run.columns[record.node].items()},
        }
        for record in dump_records(run, scene, response.provenance)
    }
    content = {
        "response": json_format.MessageToDict(response, always_print_fields_with_no_presence=True),
        "error": str(run.error or ""),
        "late": run.late,
        "stages": list(stages.values()),
        "models": models,
    }
    return {key: _as_json(value) for key, value in content.items()}


def _as_json(value: Any) -> Any:
    """JSON has no NaN, so it is spelt as protobuf's JSON spells it."""
    if isinstance(value, dict):
        return {key: _as_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(each) for each in value]
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value
