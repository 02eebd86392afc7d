"""Checks a model folder as a pod will, but with made-up values, since there is no service around it yet."""

import tempfile
from collections.abc import Collection
from pathlib import Path

import numpy as np
import pyarrow as pa

from rankplane.columns import Scope
from rankplane.compiler.features.file import FeatureFile
from rankplane.compiler.features.plan import FeaturePlan, Source, compile_plan
from rankplane.compiler.models.prepare import prepare_model
from rankplane.contract.errors import InvalidError, suggestion
from rankplane.engine.models.local import LocalModel
from rankplane.engine.models.signature import Signature

_SAMPLE_ROWS = (7, 16, 1)
_OWN_SCOPES = {"request": Scope.REQUEST, "item": Scope.ITEM, "candidate": Scope.CANDIDATE}


def plan_without_service(
    features: FeatureFile, signature: Signature, items: pa.Schema | None = None, per_candidate: Collection[str] = ()
) -> FeaturePlan:
    """Only the scene says whether a node answers once a request or once a candidate, so the first is assumed."""
    nodes = {field.partition(".")[0] for field in features.fields_read(features.by_name)} - _OWN_SCOPES.keys()
    for unread in sorted(set(per_candidate) - nodes):
        raise InvalidError(f'--per-candidate: no feature reads a node "{unread}".{suggestion(unread, nodes)}')
    scopes = {node: Scope.CANDIDATE if node in per_candidate else Scope.REQUEST for node in nodes} | _OWN_SCOPES
    sources = {name: Source(scope, items if name == "item" else None) for name, scope in scopes.items()}
    return compile_plan(features, signature.inputs, sources)


def try_model(folder: Path, plan: FeaturePlan) -> list[str]:
    """Splits and runs the model, and says what came of it. Raises InvalidError if it cannot run."""
    samples = [plan.example_sample(rows, seed) for seed, rows in enumerate(_SAMPLE_ROWS)]
    with tempfile.TemporaryDirectory(prefix="rankplane-") as prepared:
        lines = prepare_model(folder, plan.layout, samples, Path(prepared)).lines()
        model = LocalModel(Path(prepared))
        finite = all(np.isfinite(scores).all() for sample in samples for scores in model.score(sample))
    if nodes := sorted(plan.fields.keys() - _OWN_SCOPES.keys()):
        lines.append(f"The scene needs these nodes: {', '.join(nodes)}.")
    if not finite:
        lines.append("Warning: on made-up values some scores are not finite. Pods refuse that on real values.")
    return lines
