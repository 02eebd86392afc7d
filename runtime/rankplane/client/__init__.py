"""The Python client. It needs only gRPC and protobuf."""
