"""Gets an explanation: of a new request from a pod, or of a past one from the dump, both in the same form."""

import hashlib
import json
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from google.protobuf import json_format

from rankplane.bundles.fetch import fetch_and_compare
from rankplane.bundles.manifest import MANIFEST_FILE, MAX_MANIFEST_BYTES, parse_manifest
from rankplane.bundles.warmup import read_requests
from rankplane.contract.errors import InvalidError, UnavailableError
from rankplane.contract.pod import CONTRIBUTIONS_PATH, EXPLAIN_PATH, PROGRAM_PATH
from rankplane.contract.ranker_pb2 import Degradation, RankRequest
from rankplane.contract.release import BundleRef, CandidatePair
from rankplane.contract.values import candidate_count
from rankplane.storage import object_store
from rankplane.storage.cache import Cache
from rankplane.telemetry.dump_format import DECISIONS, FEATURE_PREFIX, LATE_NODES, NO_NODE, PREDICTION_PREFIX, as_json
from rankplane.telemetry.dump_reader import read_request
from rankplane_cli.backend import Backend
from rankplane_cli.backend.admin import AdminCalls, ready_ranker

Explanation = dict[str, Any]
_Rows = Mapping[int, Mapping[str, Any]]
"""One node's rows of the dump, by position."""


def find_request(path: Path, request_id: str) -> RankRequest:
    for request in read_requests(path):
        if request_id in ("", request.request_id):
            return request
    raise InvalidError(f'{path} holds no request with the id "{request_id}".' if request_id else f"{path} is empty.")


class LiveService:
    """It connects only when it must, since the dump alone answers most questions about the past."""

    def __init__(self, connect: Callable[[], Backend], name: str, pod: str, bundles: Sequence[str]) -> None:
        """`bundles` are locations that the user gave."""
        self._connect, self._name, self._pod = connect, name, pod
        self._given = list(map(_bundle_at, bundles))

    @cached_property
    def _backend(self) -> Backend:
        return self._connect()

    def dump(self) -> str:
        if not (dump := self._backend.service(self._name).spec.dump):
            raise InvalidError(
                f"{self._name} has no spec.dump, so its past requests were not kept. "
                "Give --requests with a file that holds the request, or --dump with an earlier dump."
            )
        return f"kafka://{','.join(dump.kafka.brokers)}/{dump.kafka.topic}" if dump.kafka else str(dump.uri)

    def explain(self, request: RankRequest, only: Sequence[int]) -> Explanation:
        path = f"{EXPLAIN_PATH}?{urlencode({'position': only}, doseq=True)}"
        return self._post(self._ranker(request.scene), path, json_format.MessageToJson(request))

    def program(self, scene: str) -> dict[str, str]:
        return self._post(self._ranker(scene), PROGRAM_PATH, scene)

    def contributions(self, scene: str, bundle: str, sha256: str, **pair: Any) -> dict[str, Any]:
        """A pod works them out if one answers, since it has the bundle and the keys to its storage."""
        for name, ref in self._given:
            if ref.sha256 == sha256 if sha256 else name == bundle:
                return _compare_here(CandidatePair(bundle=ref, **pair))
        refs = (ref for name, ref in self._known_bundles() if (ref.sha256 == sha256 if sha256 else name == bundle))
        if not (known := next(refs, None)):
            raise UnavailableError(f"{self._name} no longer has that bundle.")
        asked = CandidatePair(bundle=known, **pair)
        try:
            return self._post(self._ranker(scene), CONTRIBUTIONS_PATH, asked.model_dump_json())
        except UnavailableError:
            return _compare_here(asked)

    def _known_bundles(self) -> Iterator[tuple[str, BundleRef]]:
        record = self._backend.record(self._name)
        stored = (record.stable, record.rollout.candidate if record.rollout else None, *record.recent)
        variants = (each for plan in record.plans.values() for each in plan.experiment.variants.values())
        for release in (*(each.release for each in stored if each), *variants):
            yield from release.bundles.items()

    def _ranker(self, scene: str) -> str:
        if self._pod:
            return self._pod
        service = self._backend.service(self._name)
        return ready_ranker(service, service.spec.group_of(scene or service.spec.scenes[0].name))

    def _post(self, pod: str, path: str, body: str) -> dict[str, Any]:
        with closing(AdminCalls(self._backend, self._name, pod)) as admin:
            return dict(json.loads(admin.post(path, body.encode())))


def _bundle_at(uri: str) -> tuple[str, BundleRef]:
    location = uri if "://" in uri else str(Path(uri).absolute())
    encoded = object_store.read(object_store.join(location, MANIFEST_FILE), MAX_MANIFEST_BYTES)
    return parse_manifest(encoded).name, BundleRef(uri=location, sha256=hashlib.sha256(encoded).hexdigest())


def _compare_here(pair: CandidatePair) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="rankplane-") as scratch:
        return fetch_and_compare(pair, Cache(Path(scratch)))


def recall(dump: str, kafka_settings: Mapping[str, str], request_id: str) -> tuple[RankRequest, Explanation]:
    """The latest answer to a request with this id, as it was then."""
    answers: defaultdict[tuple[int, str], list[dict[str, Any]]] = defaultdict(list)
    for row in (row for rows in read_request(dump, kafka_settings, request_id) for row in rows.to_pylist()):
        answers[row["served_at_unix_ms"], row["scene"]].append(as_json(row))
    if not answers:
        raise InvalidError(
            f'{object_store.shown(dump)} holds no request with the id "{request_id}". A dump has only the share that '
            "dump.percent samples, gets it up to 30 seconds later, and lacks answers in which nothing was scored."
        )
    rows = answers[max(answers)]
    if not (recorded := next((row["request"] for row in rows if row["request"]), None)):
        raise InvalidError(f'The dump has rows of "{request_id}" but not the request, as happens above 1 MiB.')
    request = json_format.Parse(recorded, RankRequest(), ignore_unknown_fields=True)
    decisions = next((json.loads(row[DECISIONS]) for row in rows if row.get(DECISIONS)), None)
    nodes: defaultdict[str, dict[int, Any]] = defaultdict(dict)
    merged: defaultdict[int, dict[str, Any]] = defaultdict(dict)
    for row in rows:
        nodes[row["node"]][row["position"]] = row
        merged[row["position"]] |= row
    return request, {
        "response": _response(request, merged, decisions),
        "answers": len(answers),
        "error": "",
        "late": dict.fromkeys(rows[0].get(LATE_NODES, ()), ""),
        "stages": [],
        "models": {node: _model(node, own) for node, own in nodes.items() if node != NO_NODE},
        "decisions": decisions,
        "terms": {"positions": sorted(merged), "fields": _fields(merged)},
    }


def _response(request: RankRequest, rows: _Rows, decisions: Mapping[str, Any] | None) -> dict[str, Any]:
    """A score that the dump lacks is NaN."""
    scores = [rows.get(position, {}).get(f"{PREDICTION_PREFIX}score") for position in range(candidate_count(request))]
    slots = {row["slot"]: position for position, row in rows.items() if row.get("slot") is not None}
    any_row = next(iter(rows.values()))
    return {
        "requestId": request.request_id,
        "scores": [score if isinstance(score, float) else "NaN" for score in scores],
        "defaulted": [position for position, score in enumerate(scores) if not isinstance(score, float)],
        "order": decisions["order"] if decisions else [slots[slot] for slot in sorted(slots)],
        "placements": decisions["placements"] if decisions else [],
        "provenance": {
            **{name: any_row[name] for name in ("scene", "release", "experiment")},
            "degradation": Degradation.Name(any_row["degradation"]),
            "servedAtUnixMs": str(any_row["served_at_unix_ms"]),
        },
    }


def _model(node: str, rows: _Rows) -> dict[str, Any]:
    return {
        "bundle": next(iter(rows.values()))["bundle"],
        "positions": sorted(rows),
        "requestFields": {},
        "fields": _fields(rows),
        "features": _columns(rows, FEATURE_PREFIX),
        "outputs": _columns(rows, f"{PREDICTION_PREFIX}{node}."),
    }


def _fields(rows: _Rows) -> dict[str, list[Any]]:
    prefixes = (FEATURE_PREFIX, PREDICTION_PREFIX)
    return {name: each for name, each in _columns(rows, "").items() if "." in name and not name.startswith(prefixes)}


def _columns(rows: _Rows, prefix: str) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for row in rows.values() for name in row if name.startswith(prefix))
    return {name.removeprefix(prefix): [rows[at].get(name) for at in sorted(rows)] for name in names}
