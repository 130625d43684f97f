"""The gRPC front end."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tinsmith._wire import ERROR_TRAILER, MAX_MESSAGE_BYTES
from tinsmith.errors import APIConnectionError, BadRequestError, TinsmithError
from tinsmith.v1 import service_pb2 as pb

from ..core import Caller, Core
from ..core.errors import public_error
from ..core.validation.checks import check_request
from .decoding import PLAIN_BYTES, decode
from .sample_stream import SampleStream
from .tls import Tls

_SERVICE = pb.DESCRIPTOR.services_by_name["TinsmithService"]
SERVICE = _SERVICE.full_name
OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Otherwise a second service would bind the same port without complaint and take half the calls.
    ("grpc.so_reuseport", 0),
    # Clients ping to notice a dead connection. By default a server hangs up on pings under five minutes apart.
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
    # Without pings of our own, the samples of a client that vanished would never be freed.
    ("grpc.keepalive_time_ms", 60_000),
    # By default, calls are dropped once a thousand have arrived faster than Python takes them.
    ("grpc.server.max_pending_requests", 20_000),
    ("grpc.server.max_pending_requests_hard_limit", 30_000),
]

BULKY = ("SubmitOperations", "Sample")
UNCOUNTED = ("WaitOperations", "CancelOperations", "ReleaseRun", "ExpireApiKey", "RevokeApiKey")
"""`calls_per_second` must not keep a tenant from giving work back, or from stopping a key that floods."""
BODIES_PER_TENANT = 6
"""Read at a time: of bulky requests, and of each role's plain ones, so that a lesser key cannot stall a revocation."""
READ_SECONDS = 120

Context = grpc.aio.ServicerContext[Any, Any]
Method = Callable[[Caller, Any], Awaitable[Message]]


def _methods(core: Core) -> dict[str, Method]:
    return {
        "ListModels": core.models.list,
        "GetTokenizer": core.models.tokenizer,
        "CreateRun": core.runs.create,
        "AttachRun": core.runs.attach,
        "GetRun": core.runs.get,
        "ListRuns": core.runs.list,
        "ReleaseRun": core.runs.release,
        "DeleteRun": core.runs.delete,
        "SubmitOperations": core.operations.submit,
        "WaitOperations": core.operations.wait,
        "CancelOperations": core.operations.cancel,
        "ListCheckpoints": core.checkpoints.list,
        "DeleteCheckpoint": core.checkpoints.delete,
        "OpenSampler": core.sampling.open,
        "Sample": core.sampling.sample,
        "CreateTenant": core.tenants.create,
        "ListTenants": core.tenants.list,
        "SetQuotas": core.tenants.set_quotas,
        "GetUsage": core.usage.get,
        "ListAuditEvents": core.audit.list,
        "ListWorkers": core.models.workers,
        "CreateApiKey": core.keys.create,
        "ListApiKeys": core.keys.list,
        "ExpireApiKey": core.keys.expire,
        "RevokeApiKey": core.keys.revoke,
    }


class Servicer:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._places: dict[tuple[str, str], asyncio.Semaphore] = defaultdict(
            partial(asyncio.Semaphore, BODIES_PER_TENANT)
        )

    def handlers(self) -> dict[str, Any]:
        """Unary calls are served as streams, which look the same on the wire, so that no body is read without a key."""
        unary: Any = grpc.stream_unary_rpc_method_handler
        stream: Any = grpc.stream_stream_rpc_method_handler
        handlers = {name: unary(self._unary(name, method)) for name, method in _methods(self._core).items()}
        return handlers | {"SampleStream": stream(self._sample_stream, None, pb.SampleStreamResponse.SerializeToString)}

    async def _sample_stream(self, bodies: AsyncIterator[bytes], context: Context) -> None:
        async def bundles(place: asyncio.Semaphore) -> AsyncIterator[pb.SampleStreamRequest]:
            async for body in bodies:
                async with place if len(body) > PLAIN_BYTES else nullcontext():
                    bundle = await decode(pb.SampleStreamRequest, body, MAX_MESSAGE_BYTES)
                yield bundle

        async with _reported(context):
            (caller := await self._authenticate(context)).require_member("sample")
            stream = SampleStream(self._core, lambda: self._authenticate(context))
            await stream.run(bundles(self._places[caller.tenant_id, "bulky"]), context.write)

    def _unary(self, name: str, method: Method) -> Callable[[object, Context], Awaitable[bytes]]:
        kind, bulky = GetMessageClass(_SERVICE.methods_by_name[name].input_type), name in BULKY

        async def handle(_: object, context: Context) -> bytes:
            async with _reported(context), AsyncExitStack() as place:
                caller = await self._authenticate(context)
                if name not in UNCOUNTED:
                    await self._core.access.count_call(caller)
                if bulky:  # Or a read-only key could hold all the places.
                    caller.require_member("train or sample")
                await place.enter_async_context(self._places[caller.tenant_id, "bulky" if bulky else caller.role])
                request, size = await _read(context, kind, MAX_MESSAGE_BYTES if bulky else PLAIN_BYTES)
                if size <= PLAIN_BYTES or name == "Sample":  # A large submission keeps its place until it is stored.
                    await place.aclose()
                # The core looks inside each operation itself, so that it can journal the refusal.
                check_request(request, deep=name != "SubmitOperations")
                return (await method(caller, request)).SerializeToString()

        return handle

    async def _authenticate(self, context: Context) -> Caller:
        header = next((str(value) for key, value in context.invocation_metadata() or () if key == "authorization"), "")
        scheme, _, key = header.partition(" ")
        return await self._core.access.authenticate(key if scheme.lower() == "bearer" else None)


async def _read(context: Context, kind: type[Message], limit: int) -> tuple[Message, int]:
    try:
        async with asyncio.timeout(READ_SECONDS):
            body = await context.read()
    except TimeoutError:
        raise APIConnectionError(f"waiting for the request's body, which took over {READ_SECONDS} s") from None
    if not isinstance(body, bytes):
        raise BadRequestError("the call has no request")
    return await decode(kind, body, limit), len(body)


@asynccontextmanager
async def _reported(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except Exception as error:
        public = public_error(error)
        detail = public.to_proto()
        detail.message = detail.message[:1000]  # It is sent twice, and clients take only 8 KiB of trailers.
        await context.abort(public.status, public.message, ((ERROR_TRAILER, detail.SerializeToString()),))


class GrpcServer:
    """The job API, with gRPC's standard health and reflection services."""

    def __init__(self, core: Core, address: str, tls: Tls | None) -> None:
        self._core = core
        api = grpc.method_handlers_generic_handler(SERVICE, Servicer(core).handlers())
        self._server = grpc.aio.server(handlers=[api], options=OPTIONS)
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection([SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server)
        try:
            if tls is None:
                self.port = self._server.add_insecure_port(address)
            else:
                credentials = grpc.ssl_server_credentials([(tls.key.read_bytes(), tls.cert.read_bytes())])
                self.port = self._server.add_secure_port(address, credentials)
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
