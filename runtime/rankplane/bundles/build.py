"""From a model folder to a bundle. Everything is checked before anything is written."""

import os
import tempfile
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from rankplane.bundles.evaluation import Rows, describe_effect, read_rows
from rankplane.bundles.manifest import FORMAT, Manifest, describe_file
from rankplane.bundles.publish import bundle_uri, publish
from rankplane.bundles.resource import check_labels, model_bundle
from rankplane.bundles.trial import plan_without_service, try_model
from rankplane.bundles.warmup import MAX_WARMUP_REQUESTS, WARMUP_FILE, read_warmup, write_requests
from rankplane.cache import Cache
from rankplane.compiler.features.file import FILE_NAME, FeatureFile, read_features
from rankplane.compiler.features.offline import Catalogue, OfflineInputs
from rankplane.compiler.features.plan import FeaturePlan
from rankplane.compiler.models.exported import MODEL_FILE, model_files
from rankplane.compiler.models.normalise import read_signature
from rankplane.compiler.models.quantise import quantise
from rankplane.contract.base import PROCESSOR_VERSION, ObjectName
from rankplane.contract.documents import validate
from rankplane.contract.errors import InvalidError
from rankplane.contract.release import BundleRef
from rankplane.contract.sources import Table
from rankplane.engine.models.signature import SETTINGS_FILE, Signature
from rankplane.stores.items import ItemTable
from rankplane.stores.parquet import ParquetSource, table_files
from rankplane.stores.table import MappedTable, prepare_table
from rankplane.telemetry.dump_reader import read_dump_requests

# Beside its weights, which are mapped, a loaded model holds sessions, buffers and a feature plan.
_OVERHEAD_BYTES = 16 << 20
_CALIBRATION_SAMPLES = 64

Say = Callable[[str], None]


@dataclass(frozen=True)
class Options:
    """The options of `rankplane bundle build`, which describes them."""

    version: str = ""
    metrics: Mapping[str, float] = field(default_factory=dict)
    trained_at: datetime | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    items: str | None = None
    item_key: str | None = None
    per_candidate: Collection[str] = ()
    warmup_from: str | None = None
    int8: bool = False
    fp16_tables: bool = False
    data: str | None = None
    outcome: str | None = None

    def __post_init__(self) -> None:
        check_labels(self.labels)
        if self.int8 and not self.data:
            raise InvalidError("--int8 takes its ranges from real rows. Give some with --data.")
        if self.outcome and not self.data:
            raise InvalidError("--outcome names a column of --data, which is not given.")


class Built(NamedTuple):
    ref: BundleRef
    manifest: Manifest
    resource: dict[str, Any]
    """The ModelBundle."""


def build_bundle(source: Path, name: str, out: str | Path, say: Say = lambda _: None, **chosen: Any) -> Built:
    """`chosen` are fields of Options. `say` is given each line of the report."""
    options, uri = Options(**chosen), bundle_uri(str(out))
    for required in (MODEL_FILE, FILE_NAME):
        if not os.access(source / required, os.F_OK):
            raise InvalidError(f"{source} has no {required}. A model folder holds {MODEL_FILE} and {FILE_NAME}.")
    features = read_features(source / FILE_NAME)
    manifest = _describe(name, features, options)
    with tempfile.TemporaryDirectory(prefix="rankplane-") as folder:
        scratch = Path(folder)
        files = _own_files(source, [FILE_NAME, *features.files, SETTINGS_FILE, WARMUP_FILE])
        if options.warmup_from:
            files[WARMUP_FILE] = _record_warmup(options.warmup_from, scratch)
        if WARMUP_FILE in files:
            say(f"Warm-up: {len(read_warmup(files[WARMUP_FILE].parent))} recorded requests.")
        model = _checked_model(source, features, options, scratch, say)
        weights = _own_files(model, model_files(model))
        files |= weights
        described = {name: describe_file(path) for name, path in sorted(files.items())}
        memory = sum(described[name].size for name in weights) + _OVERHEAD_BYTES
        manifest = manifest.model_copy(update={"files": described, "memory_bytes": memory})
        say(f"Writing {sum(each.size for each in described.values()) / 1e6:,.1f} MB to {uri}")
        ref = publish(files, manifest, uri)
    return Built(ref, manifest, model_bundle(ref, manifest, options.labels))


def _describe(name: str, features: FeatureFile, options: Options) -> Manifest:
    """All but the files, so that a mistyped name is refused before the slow work."""
    try:
        TypeAdapter(ObjectName).validate_python(name)
    except ValidationError:
        raise InvalidError(
            f'"{name}" cannot name a ModelBundle. Use lower-case letters and digits, with "-" or "." between them.'
        ) from None
    content = {
        "format": FORMAT,
        "name": name,
        "version": options.version,
        "files": {},
        "featureVersion": features.version,
        "processorVersion": PROCESSOR_VERSION,
        "memoryBytes": 0,
        "offlineMetrics": dict(sorted(options.metrics.items())),
        "trainedAt": options.trained_at.astimezone(UTC).isoformat() if options.trained_at else "",
    }
    return validate(Manifest, content, "The bundle's options")


def _own_files(folder: Path, names: list[str]) -> dict[str, Path]:
    """Those that exist, by their names in the bundle."""
    files = {os.path.normpath(name): folder / name for name in names if os.path.lexists(folder / name)}
    for name, path in files.items():
        inside = Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))
        if not inside or not path.is_file() or Path(name).is_absolute() or ".." in Path(name).parts:
            raise InvalidError(
                f"{path} must be a file inside the model folder, not a link or path out of it. Copy it in."
            )
    return files


def _record_warmup(dump: str, scratch: Path) -> Path:
    requests = list(islice(read_dump_requests(dump), MAX_WARMUP_REQUESTS))
    if not requests:
        raise InvalidError("The dump of --warmup-from holds no request.")
    write_requests(scratch / WARMUP_FILE, requests)
    return scratch / WARMUP_FILE


def _checked_model(source: Path, features: FeatureFile, options: Options, scratch: Path, say: Say) -> Path:
    """The folder with the model to publish: the user's own, or a quantised copy."""
    signature = read_signature(source)
    item_schema = _open_table(options.items, scratch / "items").schema if options.items else None
    plan = plan_without_service(features, signature, item_schema, options.per_candidate)
    say(f'{len(signature.inputs)} inputs, feature version "{features.version}"; gives {", ".join(signature.outputs)}.')
    model = source
    if options.fp16_tables or options.data:
        rows = _rows(features, signature, plan, options, scratch)
        if options.int8 or options.fp16_tables:
            model = scratch / "quantised"
            spread = rows.samples[:: -(-len(rows.samples) // _CALIBRATION_SAMPLES)]
            for line in quantise(source, model, rows.layout, spread, options.int8, options.fp16_tables):
                say(line)
        for line in describe_effect(source, None if model == source else model, rows):
            say(line)
    for line in try_model(model, plan):
        say(line)
    return model


def _rows(features: FeatureFile, signature: Signature, plan: FeaturePlan, options: Options, scratch: Path) -> Rows:
    if not options.data:
        return Rows(plan.layout, [plan.example_sample(100, seed) for seed in range(4)])
    catalogue = None
    if plan.sequence_derivations:
        if not (options.items and options.item_key):
            raise InvalidError("A sequence feature reads the item table, so --data needs --items and --item-key too.")
        cache = Cache(scratch / "cache")
        table = MappedTable(prepare_table(Table(uri=options.items, key=options.item_key), cache))
        catalogue = Catalogue(table.schema, ItemTable(table, cache))
    source = _open_table(options.data, scratch / "data")
    return read_rows(source, OfflineInputs(features, signature.inputs, source.schema, catalogue), options.outcome)


def _open_table(uri: str, scratch: Path) -> ParquetSource:
    scratch.mkdir()
    return ParquetSource(uri, table_files(uri), scratch)
