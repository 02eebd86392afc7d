"""Answers every Rank call with an empty message, on grpc.aio and uvloop: `python serve_nothing.py PORT`."""

import sys
from typing import Any

import grpc
import uvloop


async def answer(request: bytes, context: object) -> bytes:
    return b""


async def serve(port: int) -> None:
    methods: dict[str, Any] = {"Rank": grpc.unary_unary_rpc_method_handler(answer)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("rankplane.v1.Ranker", methods)])
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    print("listening", flush=True)
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1])))
