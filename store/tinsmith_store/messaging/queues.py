"""Messages to workers: Celery on Redis, with one queue for each worker."""

import base64
import json
import logging
import os
import secrets
import threading
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from celery import Celery
from kombu.transport import redis as transport

from . import messages
from .frames import decode
from .outbox import Batch, Outbox
from .redis_clients import client, pool_options

logger = logging.getLogger(__name__)

DELIVER = "tinsmith.deliver"

_CONFIG: dict[str, Any] = {
    "broker_transport": f"{__name__}:Transport",
    "task_serializer": "json",
    "accept_content": ["json"],
    "task_ignore_result": True,
    # A task is acknowledged at once and never redelivered. The database already covers lost messages, and a prefetch
    # limit would only delay the next message.
    "task_acks_late": False,
    "worker_prefetch_multiplier": 0,
    # A message ends a pop at once, so the interval only says how often an idle consumer wakes to pop again.
    "broker_transport_options": {"ack_emulation": False, "max_retries": 0, "polling_interval": 10},
    # A consumer gives up after 100 tries by default.
    "broker_connection_max_retries": None,
    "broker_connection_retry_on_startup": True,
    "broker_channel_error_retry": True,
    "worker_cancel_long_running_tasks_on_connection_loss": True,
    "task_publish_retry": False,
    # Nobody who can write to Redis should be able to stop or reconfigure a worker.
    "worker_enable_remote_control": False,
}


class _Channel(transport.Channel):
    """Uses our connection options, since kombu's own URL parser supports few of redis-py's."""

    def _connparams(self, asynchronous: bool = False) -> dict[str, Any]:
        broker: Any = self.connection.client
        options: dict[str, Any] = broker.transport_options["pool_options"]
        self.connection_class = options["connection_class"]
        # kombu wraps the connection class, to be notified of a disconnection.
        own = super()._connparams(asynchronous)  # type: ignore[misc]
        return {
            "health_check_interval": self.health_check_interval,
            **options,
            "connection_class": own["connection_class"],
        }


class Transport(transport.Transport):
    Channel = _Channel


def make_app(redis_url: str) -> Celery:
    # These environment variables would override our settings.
    for name in ("CELERY_BROKER_URL", "CELERY_BROKER_READ_URL", "CELERY_BROKER_WRITE_URL", "CELERY_RESULT_BACKEND"):
        os.environ.pop(name, None)
    shown = f"redis://{urlsplit(redis_url).netloc.rpartition('@')[2]}"  # Only for Celery's log lines.
    app = Celery("tinsmith", broker=shown, set_as_current=False, fixups=[])
    options = _CONFIG["broker_transport_options"] | {"pool_options": pool_options(redis_url)}
    app.conf.update(_CONFIG, broker_transport_options=options)
    return app


def queue_of(address: str) -> str:
    return f"tinsmith.worker.{address}"


def to_workers(redis_url: str) -> Outbox:
    sender = client(redis_url)

    def deliver(batch: Batch) -> None:
        pipeline = sender.pipeline(transaction=False)
        for address, frames in batch.items():
            pipeline.lpush(queue_of(address), _task(queue_of(address), frames))
        pipeline.execute()

    return Outbox(deliver)


def _task(queue: str, frames: bytes) -> str:
    """A call of `DELIVER` in version 2 of Celery's message protocol, as kombu stores it in a Redis list.

    `send_task` would cost an API more than the rest of a message's way, and a round trip for each worker.
    """
    id_ = secrets.token_hex(16)
    return json.dumps(
        {
            "body": json.dumps([[base64.b64encode(frames).decode()], {}, {}]),
            "content-type": "application/json",
            "content-encoding": "utf-8",
            "headers": {"lang": "py", "task": DELIVER, "id": id_, "argsrepr": "...", "kwargsrepr": ""},
            "properties": {"delivery_tag": id_, "delivery_info": {"exchange": "", "routing_key": queue}},
        }
    )


def receive(app: Celery, address: str, on_message: Callable[[messages.Message], object]) -> None:
    """`on_message` is called from another thread."""

    @app.task(name=DELIVER, shared=False)
    def deliver(frames: str) -> None:
        for message in decode(base64.b64decode(frames)):
            on_message(message)

    consume(app, address, queue_of(address))


def consume(app: Celery, name: str, queue: str, threads: int = 1) -> None:
    """Start a Celery worker on a thread. A forked pool could not share the model. The caller handles signals."""
    make: Any = app.WorkController
    quiet = {"without_mingle": True, "without_gossip": True, "without_heartbeat": True}
    pool = {"pool": "threads" if threads > 1 else "solo", "concurrency": threads}
    controller = make(hostname=f"tinsmith@{name}", queues=[queue], **pool, **quiet)

    if threads > 1:
        app.set_default()  # A pool's threads have no current app, and would drop every task without a word.

    def run() -> None:
        app.set_current()  # Celery looks tasks up in the thread's current app.
        try:
            controller.start()
        finally:  # A process that receives no messages would hold its work for ever, so it exits.
            logger.critical("the Celery worker has stopped")
            os._exit(1)

    threading.Thread(target=run, name="celery", daemon=True).start()
