"""From a trainer's ONNX export to parts split by scope."""
