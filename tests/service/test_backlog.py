"""Calls that arrive while the API's event loop is too busy to take them."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from tinsmith._transport.connection import CALL_SECONDS
from tinsmith_service.api.grpc import OPTIONS

PATIENCE = "grpc.server_max_unrequested_time_in_server"


async def dropped_while_busy(options):
    server = grpc.aio.server(options=list(options.items()))
    health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel, ThreadPoolExecutor(1) as thread:
        check = health_pb2_grpc.HealthStub(channel).Check.future
        grpc.channel_ready_future(channel).result(30)
        calls = [check(health_pb2.HealthCheckRequest()) for _ in range(3)]
        time.sleep(1.3)
        calls.append(check(health_pb2.HealthCheckRequest()))  # An arrival makes gRPC look at its queue.
        time.sleep(0.2)
        errors = await asyncio.wrap_future(thread.submit(lambda: [call.exception(30) for call in calls]))
    await server.stop(None)
    return sum(error is not None for error in errors)


def test_a_call_keeps_its_place_for_as_long_as_its_client_waits():
    """gRPC ignores an option that it does not know, so this shows that it heeds ours."""
    assert asyncio.run(dropped_while_busy(dict(OPTIONS) | {PATIENCE: 1})) > 0
    assert dict(OPTIONS)[PATIENCE] >= CALL_SECONDS
