"""The ads104 workload: synthetic search ads, and a DeepFM over 104 features. It is for speed and exactness only.

model/model.onnx, model/features.yaml   the model, with random weights
items.parquet, users.parquet            keyed by item_id and user_id
requests.jsonl                          RankRequests in protobuf's JSON form
tensors.npz, expected.jsonl             the first requests' model inputs and scores, computed without Rankplane
"""
