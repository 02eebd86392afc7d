"""The client of a user's own gRPC feature service, for `call` nodes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import grpc

from rankplane.contract.errors import UnavailableError
from rankplane.contract.features_pb2 import FeaturesRequest, FeaturesResponse
from rankplane.contract.ranker_pb2 import RankRequest
from rankplane.contract.values import candidate_count, python_values

MAX_ANSWER_BYTES = 16 << 20
_GET = "/rankplane.v1.Features/Get"


class Features(NamedTuple):
    fields: dict[str, Any]
    candidate_fields: dict[str, list[Any]]
    """A value for each of the request's candidates."""


class FeatureService:
    """`channels` gives the channel for each call."""

    def __init__(self, target: str, channels: Callable[[], grpc.aio.Channel]) -> None:
        self._target, self._channels = target, channels

    async def call(
        self, request: RankRequest, node: str, timeout: float, metadata: tuple[tuple[str, str], ...] = ()
    ) -> Features:
        """Cancelling this cancels the call on the service too."""
        get = self._channels().unary_unary(_GET, FeaturesRequest.SerializeToString, FeaturesResponse.FromString)
        try:
            response = await get(FeaturesRequest(node=node, request=request), timeout=timeout, metadata=metadata)
        except grpc.aio.AioRpcError as error:
            raise UnavailableError(f"{self._target} gave {error.code().name}: {error.details()}") from None
        if response is None:
            raise UnavailableError(f"{self._target} answered with something other than a FeaturesResponse.")
        candidates = candidate_count(request)
        candidate_fields = python_values(response.candidate_fields)
        for name, values in candidate_fields.items():
            if not isinstance(values, list) or len(values) != candidates:
                raise UnavailableError(
                    f'{self._target}: candidate_fields["{name}"] must list a value for each of {candidates} candidates.'
                )
        return Features(python_values(response.fields), candidate_fields)
