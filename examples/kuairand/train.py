"""Trains a click model on KuaiRand-Pure, and writes what it takes to serve and evaluate it.

python train.py DATA OUT
"""

import argparse
import json
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import yaml
from network import WideAndDeep

HERE = Path(__file__).parent
LOG, USERS, VIDEOS = "log_standard_4_22_to_5_08_pure.csv", "user_features_pure.csv", "video_features_basic_pure.csv"
LAST_TRAINING_DAY = 20220504


def joined(table: pa.Table, key: str, keys: pa.ChunkedArray, source: str) -> dict[str, pa.ChunkedArray]:
    rows = table.take(pc.index_in(keys, table[key].combine_chunks()))
    return {f"{source}.{name}": rows[name] for name in rows.column_names}


def compute_ids(fields: pa.Table, out: Path) -> np.ndarray:
    pq.write_table(fields, out / "rows.parquet")
    files = [HERE / "features.yaml", "--input", out / "rows.parquet", "--output", out / "features.parquet"]
    kept = ["--keep", "is_click", "--keep", "held_out", "--keep", "request.user_id"]
    subprocess.run([sys.executable, "-m", "rankplane_cli", "features", *files, *kept], check=True)
    ids = pq.read_table(out / "features.parquet", columns=["ids"])["ids"]
    return pc.list_flatten(ids).to_numpy().reshape(len(ids), -1)


def table_rows() -> int:
    *_, last_input, stack = yaml.safe_load((HERE / "features.yaml").read_bytes())["features"]
    return stack["offsets"][-1] + last_input["buckets"]


def write_held_out(log: pa.Table, scores: np.ndarray, path: Path) -> None:
    """One request a user, with all their impressions as its candidates."""
    by_user = defaultdict(list)
    for shown, score in zip(log.to_pylist(), scores.tolist(), strict=True):
        by_user[shown["user_id"]].append((shown["video_id"], shown["tab"], shown["is_click"], score))
    with path.open("w", encoding="utf-8") as lines:
        for user, impressions in by_user.items():
            videos, tabs, labels, offline = zip(*impressions, strict=True)
            request = {
                "userId": str(user),
                "itemIds": videos,
                "candidateFields": {"tab": {"integers": {"values": tabs}}},
            }
            print(json.dumps({"request": request, "labels": labels, "offline": offline}), file=lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with KuaiRand-Pure's CSV files")
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    data, out = arguments.data, arguments.out
    for name in (LOG, USERS, VIDEOS):
        if not (data / name).is_file():
            parser.error(f"{data} has no {name}")
    shutil.rmtree(out / "candidates", ignore_errors=True)  # rollouts.py built them from an earlier run.
    for folder in ("model", "resources"):
        (out / folder).mkdir(parents=True, exist_ok=True)

    # Play and stay times are left out: they are outcomes, which no ranker knows in advance.
    log = pyarrow.csv.read_csv(data / LOG).select(["user_id", "video_id", "date", "tab", "is_click"])
    users, videos = pyarrow.csv.read_csv(data / USERS), pyarrow.csv.read_csv(data / VIDEOS)
    pq.write_table(users, out / "users.parquet")
    pq.write_table(videos, out / "videos.parquet")
    # A request's user id is text, and text and integers cross differently.
    fields = {"request.user_id": log["user_id"].cast(pa.string()), "candidate.tab": log["tab"]}
    fields |= joined(users, "user_id", log["user_id"], "user") | joined(videos, "video_id", log["video_id"], "item")
    training = log["date"].to_numpy() <= LAST_TRAINING_DAY
    rows = pa.table(fields | {"is_click": log["is_click"], "held_out": ~training})
    pq.write_table(rows.filter(~training), out / "held-out.parquet")
    ids = compute_ids(rows, out)

    network = WideAndDeep(table_rows(), ids.shape[1])
    network.fit(ids[training], log["is_click"].to_numpy()[training])
    onnx.save(network.to_onnx(), out / "model/model.onnx")
    shutil.copyfile(HERE / "features.yaml", out / "model/features.yaml")
    shutil.copyfile(HERE / "service.yaml", out / "resources/service.yaml")
    scores = network.predict(ids[~training])
    write_held_out(log.filter(~training), scores, out / "held-out.jsonl")
    np.save(out / "held-out-scores.npy", scores)
    print(f"Trained on {training.sum():,} impressions and held out {(~training).sum():,}.")


if __name__ == "__main__":
    main()
