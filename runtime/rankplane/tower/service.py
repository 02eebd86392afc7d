"""The Open Inference Protocol's methods. A model's name is its bundle's digest, so a call names the exact bundle."""

import math
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any, NoReturn

import grpc

from rankplane.contract import inference_pb2 as messages
from rankplane.contract.errors import RankplaneError, RequestError, UnavailableError
from rankplane.engine.models import protocol
from rankplane.tower.inputs import read_inputs
from rankplane.tower.metrics import TowerMetrics
from rankplane.tower.runner import Runner, Served

_Context = grpc.aio.ServicerContext[Any, Any]
_CODES: dict[type[RankplaneError], grpc.StatusCode] = {
    RequestError: grpc.StatusCode.INVALID_ARGUMENT,
    UnavailableError: grpc.StatusCode.RESOURCE_EXHAUSTED,
}


class InferenceService:
    def __init__(
        self, find: Callable[[str], Served | None], is_ready: Callable[[], bool], runner: Runner, metrics: TowerMetrics
    ) -> None:
        self._find, self._is_ready, self._runner, self._metrics = find, is_ready, runner, metrics
        handlers: dict[str, Callable[..., Any]] = {
            "ServerLive": self._server_live,
            "ServerReady": self._server_ready,
            "ModelReady": self._model_ready,
            "ServerMetadata": self._server_metadata,
            "ModelMetadata": self._model_metadata,
            "ModelInfer": self._model_infer,
        }
        self.methods: dict[str, Any] = {
            name: grpc.unary_unary_rpc_method_handler(
                handler,
                getattr(messages, f"{name}Request").FromString,
                getattr(messages, f"{name}Response").SerializeToString,
            )
            for name, handler in handlers.items()
        }

    async def _server_live(self, _: messages.ServerLiveRequest, __: _Context) -> messages.ServerLiveResponse:
        return messages.ServerLiveResponse(live=True)

    async def _server_ready(self, _: messages.ServerReadyRequest, __: _Context) -> messages.ServerReadyResponse:
        return messages.ServerReadyResponse(ready=self._is_ready())

    async def _model_ready(self, request: messages.ModelReadyRequest, _: _Context) -> messages.ModelReadyResponse:
        return messages.ModelReadyResponse(ready=self._find(request.name) is not None)

    async def _server_metadata(
        self, _: messages.ServerMetadataRequest, __: _Context
    ) -> messages.ServerMetadataResponse:
        return messages.ServerMetadataResponse(name="rankplane", version=version("rankplane"))

    async def _model_metadata(
        self, request: messages.ModelMetadataRequest, context: _Context
    ) -> messages.ModelMetadataResponse:
        served = await self._warm(request.name, context)
        return messages.ModelMetadataResponse(
            name=request.name,
            platform="onnxruntime_onnx",
            inputs=[protocol.describe(each.name, each.dtype, each.shape) for each in served.model.signature.inputs],
            outputs=[
                protocol.describe(name, each.dtype, (None, *each.shape[1:])) for name, each in served.example.items()
            ],
        )

    async def _model_infer(self, request: messages.ModelInferRequest, context: _Context) -> messages.ModelInferResponse:
        served = await self._warm(request.model_name, context)
        remaining = context.time_remaining()
        deadline = math.inf if remaining is None else time.monotonic() + remaining
        try:
            tensors = await self._runner.run(served, read_inputs(request, served.model.signature.inputs), deadline)
        except RankplaneError as error:
            await self._refuse(context, _CODES.get(type(error), grpc.StatusCode.INTERNAL), str(error))
        self._metrics.calls.labels("OK").inc()
        outputs, raw = protocol.pack(tensors)
        return messages.ModelInferResponse(
            model_name=request.model_name,
            model_version=request.model_version,
            id=request.id,
            outputs=outputs,
            raw_output_contents=raw,
        )

    async def _warm(self, name: str, context: _Context) -> Served:
        served = self._find(name)
        if served is None:
            await self._refuse(context, grpc.StatusCode.NOT_FOUND, f'bundle "{name[:64]}" is not warm on this tower')
        return served

    async def _refuse(self, context: _Context, code: grpc.StatusCode, cause: str) -> NoReturn:
        self._metrics.calls.labels(code.name).inc()
        await context.abort(code, cause[:1000])
