"""The remote client against servers that misbehave."""

import asyncio
from types import SimpleNamespace

import grpc
import pytest

from rankplane.contract.errors import UnavailableError
from rankplane.contract.inference_pb2 import InferTensor, ModelInferResponse
from rankplane.engine.models.protocol import SERVICE
from rankplane.engine.models.remote import RemoteModel
from tests.support.sequence_model import read_plan, write_din


@pytest.fixture(scope="module")
def din(tmp_path_factory):
    folder = write_din(tmp_path_factory.mktemp("din"))
    signature, plan = read_plan(folder)
    return SimpleNamespace(folder=folder, signature=signature, plan=plan)


async def score(din, target, sample, max_rows=None, timeout=120):
    async with grpc.aio.insecure_channel(target) as channel:
        client = RemoteModel(lambda: channel, "model", "1", din.signature, din.plan.layout, True, max_rows)
        return (await client.infer(client.encode(sample.blocks, sample.rows), timeout))[0]


@pytest.fixture
async def answering():
    """Starts a server whose every ModelInfer is `handler`, and gives its address."""
    server = grpc.aio.server()

    async def start(handler):
        methods = {"ModelInfer": grpc.unary_unary_rpc_method_handler(handler)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, methods)])
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        return f"127.0.0.1:{port}"

    yield start
    await server.stop(0)


def typed(name="ctr", values=(0.25, 0.5), shape=(2, 1)):
    tensor = InferTensor(name=name, datatype="FP64", shape=shape, contents={"fp64_contents": values})
    return ModelInferResponse(outputs=[tensor]).SerializeToString()


@pytest.mark.parametrize(
    "fault", [{"name": "cvr"}, {"values": [1], "shape": [1, 1]}, {"shape": [2, 2]}, {"values": [], "shape": [2, 0]}]
)
async def test_an_answer_that_does_not_fit_gives_no_scores(din, answering, fault):
    async def handler(*_):
        return typed(**fault)

    with pytest.raises(UnavailableError, match="does not fit the bundle"):
        await score(din, await answering(handler), din.plan.example_sample(2))


async def test_a_replica_that_lacks_the_model_costs_one_more_call(din, answering):
    codes = [grpc.StatusCode.OK, grpc.StatusCode.NOT_FOUND]

    async def handler(_, context):
        context.set_code(codes.pop())
        return typed()

    assert (await score(din, await answering(handler), din.plan.example_sample(2))).tolist() == [0.25, 0.5]


async def test_a_slow_server_is_given_up_at_the_timeout(din, answering):
    async def handler(*_):
        await asyncio.Event().wait()

    with pytest.raises(UnavailableError, match="DEADLINE_EXCEEDED"):
        await score(din, await answering(handler), din.plan.example_sample(5), max_rows=2, timeout=0.05)
