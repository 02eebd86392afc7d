"""Which files of a folder are a table, and whether its writer has finished."""

import json
import re
from collections.abc import Sequence

from rankplane import storage
from rankplane.contract.errors import InvalidError, UnavailableError
from rankplane.stores.position import POSITION_FILE

# Their logs say which files are current, so reading every file would bring deleted rows back.
_TABLE_FORMATS = {
    "a Delta Lake": re.compile(r"(^|/)_delta_log/"),
    "an Iceberg": re.compile(r"(^|/)metadata/[^/]*\.metadata\.json(\.gz)?$"),
    "a Hudi": re.compile(r"(^|/)\.hoodie/"),
}
_STAGING = re.compile(r"(^|/)(\.spark-staging-|\.hive-staging|__magic)[^/]*")
_STARTED = re.compile(r"(.*/|)_started_([^/]*)")
_COMMITTED = re.compile(r"(.*/|)_committed_[^/]*")


def table_files(uri: str) -> list[storage.File]:
    """The parts and the position file, without the markers and checksums that writers leave beside them."""
    files, name = storage.list_files(uri), storage.shown(uri)
    names = {file.name for file in files}
    for kind, sign in _TABLE_FORMATS.items():
        if any(map(sign.search, names)):
            raise InvalidError(
                f"{name} is {kind} table, whose files also hold deleted rows. Export it as plain Parquet."
            )
    if sign_of_writing := _unfinished(names):
        raise UnavailableError(f"{name} is still being written: it has {sign_of_writing}.")
    replaced = _replaced(files)
    files = [file for file in files if file.name not in replaced]
    if not any(map(is_part, files)):
        raise storage.MissingError(f"{name} holds no Parquet files.")
    return [file for file in files if is_part(file) or file.name == POSITION_FILE]


def is_part(file: storage.File) -> bool:
    is_marker = file.name and not file.size and not file.name.endswith(".parquet")
    return not is_marker and not any(step.startswith(("_", ".")) for step in file.name.split("/"))


def _unfinished(names: set[str]) -> str:
    if "_SUCCESS" not in names and any(name.startswith("_temporary/") for name in names):
        return "_temporary and no _SUCCESS"
    for name in sorted(names):
        if staging := _STAGING.search(name):
            return name[: staging.end()]
        if (started := _STARTED.fullmatch(name)) and f"{started[1]}_committed_{started[2]}" not in names:
            return f"{name} and no _committed_{started[2]}"
    return ""


def _replaced(files: Sequence[storage.File]) -> set[str]:
    """Databricks lists the parts that an overwrite replaced in its commit marker, and deletes them only later."""
    names: set[str] = set()
    for file in files:
        if file.size and (marker := _COMMITTED.fullmatch(file.name)):
            try:
                names.update(marker[1] + part for part in json.loads(storage.read(file.uri)).get("removed", ()))
            except (ValueError, AttributeError, TypeError):
                raise UnavailableError(f"{storage.shown(file.uri)} is not a whole commit marker.") from None
    return names
