"""Looks inside a finished request, for the dump and for `explain`. Features are computed again, off its path."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from google.protobuf import json_format

from rankplane.columns import Array
from rankplane.compiler.scenes.scene import CompiledScene
from rankplane.contract.formula import TIME_IN_CONTEXT
from rankplane.contract.ranker_pb2 import Provenance, RankResponse
from rankplane.engine.context import Execution, Ranked
from rankplane.engine.request import request_values
from rankplane.engine.steps.candidates import as_list, overlap, positions_of
from rankplane.engine.steps.predicting import Predicted
from rankplane.telemetry.dump_format import DumpRecord


def dump_records(execution: Execution, scene: CompiledScene, provenance: Provenance) -> Iterator[DumpRecord]:
    """One for each model node that was given candidates."""
    context, ranked, results, blueprint = execution.context, execution.ranked, execution.results, scene.blueprint
    if ranked is None:
        return
    for node, main in blueprint.models.items():
        predicted: Predicted = results[node]
        model, started = predicted.begun
        candidates = results[model.reader.on]
        if not len(rows := candidates.rows):
            continue
        positions = positions_of(candidates.positions, len(rows))
        use = blueprint.lights[node] if model.is_light else main
        once, by_row = model.reader.values(context, results), model.reader.columns(results)
        items = scene.resources.items.take(rows, use.plan.fields.get("item", []))
        by_row["item"] = dict(zip(items.schema.names, items.columns, strict=True))
        yield DumpRecord(
            request=context.request,
            provenance=provenance,
            node=node,
            feature_version=use.bundle.features.version,
            positions=positions,
            request_fields=_read(use.plan.fields, once),
            row_fields=_read(use.plan.fields, by_row),
            features=use.plan.named(model.predictor.inputs(started.features, rows, by_row)),
            predictions=_predictions(ranked, positions),
            field_types=use.plan.field_types,
            request_time=request_values(context.request, [TIME_IN_CONTEXT], context.unix_time)[TIME_IN_CONTEXT],
        )


def _predictions(ranked: Ranked, positions: Array) -> dict[str, Array]:
    """Masked for the candidates that did not reach the phase of a prediction."""
    predictions = {**ranked.predictions, "score": ranked.scores}
    for key, column in predictions.items():
        among, places = overlap(ranked.reached.get(key, ranked.positions), positions)
        predictions[key] = np.ma.masked_array(np.zeros(len(positions), np.float32), ~among)
        predictions[key][among] = column[places]
    return predictions


def _read(fields: Mapping[str, Sequence[str]], sources: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    found = {f"{source}.{name}": sources.get(source, {}).get(name) for source in fields for name in fields[source]}
    return {field: value for field, value in found.items() if value is not None}


def explanation(execution: Execution, scene: CompiledScene, response: RankResponse) -> dict[str, Any]:
    """Under `models`, every list has a value for each of `positions`."""
    stages: dict[tuple[str, str], dict[str, Any]] = {}
    for timing in execution.timings:
        blank = {
            "node": timing.node,
            "stage": timing.stage,
            "startedMs": 1000 * timing.started,
            "queuedMs": 0,
            "ranMs": 0,
        }
        stage = stages.setdefault((timing.node, timing.stage), blank)
        stage["queuedMs"] += 1000 * timing.queued
        stage["ranMs"] += 1000 * timing.ran
    models = {
        record.node: {
            "bundle": response.provenance.bundles[record.node],
            "positions": record.positions.tolist(),
            "requestFields": dict(record.request_fields),
            "fields": {name: as_list(column) for name, column in record.row_fields.items()},
            "features": {name: as_list(column) for name, column in record.features.items()},
            "outputs": {name: as_list(column) for name, column in execution.results[record.node].fields.items()},
        }
        for record in dump_records(execution, scene, response.provenance)
    }
    selects = {
        node: {"positions": kept.positions.tolist(), "failed": kept.failed.tolist(), "cut": kept.cut()[0].tolist()}
        for node in scene.blueprint.selects
        if (kept := execution.results.get(node))
    }
    content = {
        "response": json_format.MessageToDict(response, always_print_fields_with_no_presence=True),
        "error": str(execution.error or ""),
        "late": execution.late,
        "stages": list(stages.values()),
        "models": models,
        "selects": selects,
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
