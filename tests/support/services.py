"""A real service for tests, and ways to break it."""

import os
import time
from contextlib import contextmanager, suppress
from unittest import mock

import grpc
import numpy as np
import psutil

import tinsmith
from tests.support.engines import tokens
from tinsmith._launch import LocalService
from tinsmith.v1.service_pb2_grpc import TinsmithServiceStub
from tinsmith_store.store import Store

ADAM = tinsmith.AdamParams(learning_rate=1e-2, eps=1e-8)
PROBE = tokens(24, seed=99)


class Service(LocalService):
    def __init__(self, model, home, *options, threads=None):
        super().__init__([model], home, ["--device=cpu", *options])
        self.model, self._environment = model, {"OMP_NUM_THREADS": str(threads)} if threads else {}

    def start(self):
        with mock.patch.dict(os.environ, self._environment):
            return super().start()

    @property
    def store(self):
        return Store.in_folder(self.home)

    def worker(self):
        """The live worker process, which this test's own service started."""
        return wait_for(lambda: psutil.Process(self.process.pid).children())[0]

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

    @contextmanager
    def blobs_unwritable(self):
        """Stands for a full disk."""
        folder, aside = self.home / "blobs", self.home / "aside"
        folder.rename(aside)
        try:
            yield
        finally:
            aside.rename(folder)

    def tenant(self, name):
        with self.client() as admin:
            key = admin.create_rest_client().create_api_key(name).result()
        return tinsmith.ServiceClient(base_url=self.url, api_key=key)

    @contextmanager
    def raw(self, key=None):
        """`call(METHOD, request)` without the SDK."""
        with grpc.insecure_channel(self.url.removeprefix("grpc://")) as channel:
            stub, metadata = TinsmithServiceStub(channel), [("authorization", f"Bearer {key or self.key}")]
            yield lambda method, request: getattr(stub, method)(request, metadata=metadata, timeout=60)


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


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


def close(first, second):
    return np.allclose(first, second, rtol=0, atol=1e-4)
