"""The gRPC front end."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import grpc
from google.protobuf.message import Message
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tinsmith._wire import MAX_MESSAGE_BYTES
from tinsmith.errors import TinsmithError
from tinsmith.v1 import service_pb2 as pb
from tinsmith.v1 import service_pb2_grpc

from ..core import Caller, Core
from ..core.errors import public_error
from ..core.validation.checks import refuse_unknown_fields
from .sample_stream import SampleStream

SERVICE = pb.DESCRIPTOR.services_by_name["TinsmithService"].full_name
OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Otherwise a second service would bind the same port without complaint and take half the calls.
    ("grpc.so_reuseport", 0),
    # Clients ping to notice a dead connection. By default a server hangs up on pings under five minutes apart.
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
]

Context = grpc.aio.ServicerContext[Any, Any]


class Servicer:
    def __init__(self, core: Core) -> None:
        self._core = core
        self.ListModels = self._unary(core.models.list)
        self.GetTokenizer = self._unary(core.models.tokenizer)
        self.CreateRun = self._unary(core.runs.create)
        self.AttachRun = self._unary(core.runs.attach)
        self.GetRun = self._unary(core.runs.get)
        self.ListRuns = self._unary(core.runs.list)
        self.DeleteRun = self._unary(core.runs.delete)
        # The core looks inside each operation itself, so that it can journal the refusal.
        self.SubmitOperations = self._unary(core.operations.submit, deep=False)
        self.WaitOperations = self._unary(core.operations.wait)
        self.ListCheckpoints = self._unary(core.checkpoints.list)
        self.DeleteCheckpoint = self._unary(core.checkpoints.delete)
        self.OpenSampler = self._unary(core.sampling.open)
        self.Sample = self._unary(core.sampling.sample)
        self.CreateApiKey = self._unary(core.tenants.create_key)

    async def SampleStream(self, bundles: AsyncIterator[pb.SampleStreamRequest], context: Context) -> None:
        async with _reported(context):
            await self._authenticate(context)
            await SampleStream(self._core, lambda: self._authenticate(context)).run(bundles, context.write)

    def _unary(
        self, method: Callable[[Caller, Any], Awaitable[Message]], deep: bool = True
    ) -> Callable[[Message, Context], Awaitable[Message]]:
        async def handle(request: Message, context: Context) -> Message:
            async with _reported(context):
                caller = await self._authenticate(context)
                refuse_unknown_fields(request, deep)
                return await method(caller, request)

        return handle

    async def _authenticate(self, context: Context) -> Caller:
        header = next((str(value) for key, value in context.invocation_metadata() or () if key == "authorization"), "")
        scheme, _, key = header.partition(" ")
        return await self._core.tenants.authenticate(key if scheme.lower() == "bearer" else None)


@asynccontextmanager
async def _reported(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except Exception as error:
        public = public_error(error)
        await context.abort(public.status, public.message)


class GrpcServer:
    """The job API, with gRPC's standard health and reflection services."""

    def __init__(self, core: Core, address: str) -> None:
        self._core = core
        self._server = grpc.aio.server(options=OPTIONS)
        self._health = health.aio.HealthServicer()
        service_pb2_grpc.add_TinsmithServiceServicer_to_server(Servicer(core), self._server)  # type: ignore[arg-type]
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection([SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server)
        try:
            self.port = self._server.add_insecure_port(address)
        except RuntimeError:
            raise TinsmithError(f"cannot listen on {address}; if it is in use, choose another --grpc-port") from None

    async def start(self) -> None:
        await self.report_readiness()
        await self._server.start()

    async def report_readiness(self) -> None:
        """The unnamed health service says alive; the job API's says whether every model can take work."""
        status = health_pb2.HealthCheckResponse
        await self._health.set(SERVICE, status.NOT_SERVING if self._core.models.obstacles() else status.SERVING)

    async def stop(self) -> None:
        # No grace is needed: clients repeat whatever was cut off.
        await asyncio.shield(self._server.stop(None))
