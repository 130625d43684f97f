"""A real embedded service for tests, ways to break it, and work to give it."""

import json
import os
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from unittest import mock

import numpy as np
import psutil
from sqlalchemy import select

import tinsmith
from tests.support.deployment import Deployment, wait_for
from tests.support.engines import tokens
from tinsmith.launch import LocalService
from tinsmith_store.store import Store
from tinsmith_store.tables import ROW_BYTES, Operation

ADAM = tinsmith.AdamParams(learning_rate=1e-2, eps=1e-8)
DEVICE = os.environ.get("TEST_DEVICE", "cpu")
PROBE = tokens(24, seed=99)


class Service(Deployment, LocalService):
    def __init__(self, model, home, *options, threads=None):
        super().__init__([model], home, [f"--device={DEVICE}", "--dtype=float32", *options])
        self.model, self._environment = model, {"OMP_NUM_THREADS": str(threads)} if threads else {}

    def start(self):
        with mock.patch.dict(os.environ, self._environment | self.fault_environment()):
            return super().start()

    @property
    def urls(self):
        return [self.url]

    @property
    def http_urls(self):
        return [self.http_url]

    @property
    def store(self):
        return Store.in_folder(self.home)

    def worker(self):
        """The live worker process, which this test's own service started."""

        def live():
            with suppress(psutil.NoSuchProcess):  # A stand-in outlives its worker for a moment.
                children = psutil.Process(self.process.pid).children()
                workers = (child for child in children if "tinsmith_worker" in child.cmdline())
                return next((self.worker_behind(child.pid) for child in workers), None)

        return wait_for(live)

    def kill_worker(self):
        worker = self.worker()
        worker.kill()
        wait_for(lambda: not worker.is_running())

    def kill_everything(self):
        worker = self.worker()
        worker.suspend()  # Or it would notice the service's death and snapshot.
        self.process.kill()
        worker.kill()
        self.process.wait()

    @contextmanager
    def worker_frozen(self):
        """Frozen while it has no transaction open, which would block the service too."""
        worker = self.worker()
        with self.store.db.write() as session:
            session.connection()
            worker.suspend()
            wait_for(lambda: worker.status() == psutil.STATUS_STOPPED)
        try:
            yield
        finally:
            with suppress(psutil.NoSuchProcess):
                worker.resume()

    def overwrite_blob(self, key, data):
        (self.home / "blobs" / key).write_bytes(data)


def get(url, tls=None):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls))
    try:
        with opener.open(url) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


def sft_datum(sequence, weight=1.0):
    return tinsmith.Datum(sequence[:-1], {"target_tokens": sequence[1:], "weights": np.full(len(sequence) - 1, weight)})


def batch(seed, size=3, length=16):
    return [sft_datum(tokens(length, seed=1000 * seed + row)) for row in range(size)]


def train(trainer, seeds):
    """A step for each seed, with every call awaited."""
    for seed in seeds:
        trainer.forward_backward(batch(seed), "cross_entropy").result()
        trainer.optim_step(ADAM).result()
    return trainer


def probe(trainer):
    """A fingerprint of a run's weights."""
    return trainer.forward([sft_datum(PROBE)], "cross_entropy").result().loss_fn_outputs[0]["logprobs"].tolist()


def probe_sampler(sampler):
    return sampler.compute_logprobs(PROBE).result()[1:]


def stored_bytes(client):
    return sum(key.stored_bytes for key in client.create_admin_client().get_usage().result())


def journal_bytes(service, run_id):
    """Of a run that has no snapshot yet."""
    with service.store.db.read() as session:
        rows = session.execute(select(Operation.request, Operation.result).filter_by(run_id=run_id))
        return sum(ROW_BYTES + len(request or b"") + len(result or b"") for request, result in rows)


def close(first, second):
    return np.allclose(first, second, rtol=0, atol=1e-4)


DEADLY_TOKEN = 258
"""No other batch starts with it."""
DEADLY = [sft_datum([DEADLY_TOKEN, 1, 2])]
