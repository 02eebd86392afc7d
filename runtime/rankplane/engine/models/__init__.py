"""Runs prepared ONNX models, in process or on a tower."""
