"""A real cluster for tests: `tinsmith api` and `tinsmith worker` processes on PostgreSQL, Redis and SeaweedFS."""

import os
import secrets
import socket
import sys
import threading
from contextlib import contextmanager, suppress
from functools import partial
from unittest import mock

import psutil
import psycopg
from sqlalchemy import select, text

from tests.support.deployment import Deployment, wait_for
from tinsmith.launch import is_ready
from tinsmith_service.local.program import Program, free_port
from tinsmith_store.connect import open_store, upgrade_store
from tinsmith_store.process.settings import StoreSettings
from tinsmith_store.tables import Run

TINSMITH = [sys.executable, "-P", "-m", "tinsmith"]


def fresh_environment(backing):
    """An empty database and prefix. Redis can be shared, since queues have names of their own."""
    name, given = f"test_{secrets.token_hex(6)}", backing.environment
    with psycopg.connect(given["TINSMITH_DATABASE_URL"], autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    places = ("TINSMITH_DATABASE_URL", "TINSMITH_S3_URL")
    return given | {variable: f"{given[variable].rpartition('/')[0]}/{name}" for variable in places}


def variables(**settings):
    return {name if name.isupper() else f"TINSMITH_{name.upper()}": str(value) for name, value in settings.items()}


def connect(environment, upgrade=False):
    names = ("database_url", "s3_url", "s3_endpoint_url")
    settings = StoreSettings(**{name: environment[f"TINSMITH_{name.upper()}"] for name in names})
    with mock.patch.dict(os.environ, environment):
        if upgrade:
            upgrade_store(settings)
        return open_store(settings)


class Cluster(Deployment):
    """As an orchestrator would, it starts again whatever dies, unless that is `left_down`."""

    def __init__(
        self,
        backing,
        model,
        home,
        *options,
        apis=1,
        workers=1,
        threads=1,
        beat=False,
        runner=False,
        places=None,
        roles=(),
        **settings,
    ):
        """`settings` are for every process. Those in capitals are other variables."""
        self.backing, self.model, self.home, self._options = backing, model, home, options
        self.key = f"tml-{secrets.token_hex(16)}"
        self.environment = (places or fresh_environment(backing)) | self.fault_environment()
        self.environment |= {"TINSMITH_ADMIN_KEY": self.key, "OMP_NUM_THREADS": str(threads)}
        self.environment |= variables(**settings)
        self.store = connect(self.environment, upgrade=True)
        self.apis = [self._api(number) for number in range(apis)]
        self.workers = [self._worker(*each) for each in enumerate(roles or ["both"] * workers)]
        self.programs = [*self.apis, *self.workers, *[self.program("beat", "beat")] * beat]
        self.programs += [self.program("runner", "runner")] * runner
        self.url, self.http_url = self.apis[0].url, self.apis[0].http_url
        self.urls, self.http_urls = [api.url for api in self.apis], [api.http_url for api in self.apis]
        self._wanted, self._changing, self._ended = set(), threading.RLock(), threading.Event()

    def program(self, name, *arguments, ready=None):
        return Program(name, [*TINSMITH, *arguments], self.home / f"{name}.log", self.environment, ready)

    def start(self):
        self.keep_up(*self.programs)
        for api in self.apis:
            api.wait_until_ready()
        return self

    def wait_until_ready(self):
        for program in self.workers:
            program.wait_until_ready()
        wait_for(lambda: not self.workers or all(is_ready(api.http_url) for api in self.apis))
        return self

    def keep_up(self, *programs):
        with self._changing:
            self._wanted.update(program.start() for program in programs)

    def stop(self):
        programs = self._let_go(*self._wanted)
        for program in programs:
            program.process.terminate()
        for program in programs:
            program.stop()

    def __enter__(self):
        threading.Thread(target=self._revive, daemon=True).start()
        try:
            return self.start().wait_until_ready()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        self._ended.set()
        self._let_go(*self._wanted)
        for program in self.programs:
            program.kill()
        self.store.db.engine.dispose()

    @contextmanager
    def left_down(self, *programs):
        """Within the block, whatever ends stays down."""
        self._let_go(*programs)
        try:
            yield
        finally:
            self.keep_up(*programs)

    def worker(self, program=None):
        return self.worker_behind((program or self.workers[0]).process.pid)

    def holder(self, trainer):
        """The worker that a run is placed on, if any."""
        with self.store.db.read() as session:
            worker_id = session.scalar(select(Run.worker_id).where(Run.id == trainer.model_id)) or ""
        for program in self.workers:
            with suppress(psutil.NoSuchProcess):
                if program.process.poll() is None and f"-{self.worker(program).pid}-" in worker_id:
                    return program
        return None

    def kill_worker(self):
        with self.left_down(self.workers[0]):
            self.workers[0].kill()

    def kill_everything(self):
        for program in self._let_go(*self._wanted):
            program.kill()

    @contextmanager
    def worker_frozen(self, program=None):
        """Frozen while it holds no lock, which would hold the API up for some seconds."""
        worker = self.worker(program)
        writing = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND backend_xid IS NOT NULL"

        def freeze():
            worker.resume()
            wait_for(lambda: worker.status() != psutil.STATUS_STOPPED)
            worker.suspend()
            wait_for(lambda: worker.status() == psutil.STATUS_STOPPED)
            with self.store.db.read() as session:
                return not session.scalar(text(writing))

        wait_for(freeze)
        try:
            yield
        finally:
            with suppress(psutil.NoSuchProcess):
                worker.resume()

    def overwrite_blob(self, key, data):
        self.store.blobs._client.put_object(**self.store.blobs._at(key), Body=data)

    def _api(self, number):
        http, grpc = free_port(), free_port()
        arguments = [f"--model={self.model}", f"--http-port={http}", f"--grpc-port={grpc}"]
        api = self.program(f"api-{number}", "api", *arguments, ready=partial(_listens, grpc))
        api.url, api.http_url = f"grpc://127.0.0.1:{grpc}", f"http://127.0.0.1:{http}"
        return api

    def _worker(self, number, role):
        http_url = f"http://127.0.0.1:{(port := free_port())}"
        arguments = [f"--model={self.model}", "--device=cpu", f"--role={role}", f"--health-port={port}", *self._options]
        worker = self.program(f"worker-{number}", "worker", *arguments, ready=partial(is_ready, http_url))
        worker.http_url = http_url
        return worker

    def _let_go(self, *programs):
        with self._changing:
            self._wanted.difference_update(programs)
        return programs

    def _revive(self):
        while not self._ended.wait(0.1):
            with self._changing:
                self.keep_up(*self._wanted)


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
