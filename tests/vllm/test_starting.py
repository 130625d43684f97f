"""The settings for vLLM, and how a worker starts one."""

import asyncio
import logging
import os
import sys
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace

import click
import psutil
import pytest

from tests.support.deployment import wait_for
from tests.support.vllm import have_ended
from tinsmith.errors import BadRequestError
from tinsmith.v1.admin_pb2 import ModelOptions
from tinsmith_service.embedded import model_options
from tinsmith_store.process.settings import EngineSettings, VllmSettings, WorkerSettings
from tinsmith_store.tables import Model
from tinsmith_worker.sampling.vllm import reach
from tinsmith_worker.sampling.vllm.base import Base
from tinsmith_worker.sampling.vllm.client import LostError, UnservedError
from tinsmith_worker.sampling.vllm.launch import Launch, command_line, place

STUBBORN = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if os.fork():
    open(sys.argv[1], "w").write(str(os.getpid()))
time.sleep(600)
"""


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"command": "vllm serve", "url": "http://127.0.0.1:9"}, "either"),
        ({"fallback": "none"}, "needs --vllm-command"),
        ({"url": "http://127.0.0.1:9"}, "needs --vllm-folder"),
        ({"url": "http://me:secret@127.0.0.1:9", "folder": "/"}, "VLLM_API_KEY"),
        ({"command": "vllm serve --api_key=secret"}, "cannot have --api-key"),
        ({"command": "vllm serve --port 8000"}, "cannot have --port"),
        ({"command": "vllm 'serve"}, "not a command line"),
        ({"command": " "}, "no program"),
    ],
)
def test_settings_that_make_no_sense_are_refused(given, named):
    with pytest.raises(click.UsageError, match=named) as refusal:
        WorkerSettings(**{f"vllm_{name}": value for name, value in given.items()})
    assert "secret" not in refusal.value.message


def test_no_request_can_set_them_and_an_added_model_is_not_sent_to_anothers_server():
    for name in (each.name for each in fields(VllmSettings)):
        assert name not in ModelOptions.DESCRIPTOR.fields_by_name
        with pytest.raises(BadRequestError, match="only where the service is started"):
            model_options.check({name: "touch anything"})
    own = WorkerSettings(vllm_url="http://127.0.0.1:9", vllm_folder="/", vllm_fallback="none"), EngineSettings()
    uses = [
        WorkerSettings(**model_options.settings_for("m", options, *own)["worker"]).uses_vllm for options in (None, {})
    ]
    assert uses == [True, False]
    assert WorkerSettings(**model_options.settings_for("m", {}, *own, named=True)["worker"]).uses_vllm


def test_a_quantized_base_is_refused():
    with pytest.raises(UnservedError, match="--quantize int4"):
        Base.of(None, Model(identity={"quantize": "int4"}, anatomy={"naming": {}}))


def test_the_operators_flags_win():
    flags = {"--max-loras": ["8"], "--enable-lora": [], "--dtype": ["float32"]}
    line = command_line(["env", "A=1", "vllm", "serve", "--max_loras=2", "--no-enable-lora"], Path("/m"), flags)
    assert " ".join(line) == "env A=1 vllm serve /m --max_loras=2 --no-enable-lora --dtype float32"
    assert command_line(["python", "-m", "server"], Path("/m"), {}) == ["python", "-m", "server", "--model=/m"]


def test_it_gets_the_gpus_that_the_engine_leaves():
    assert place("4,5,6,7", 0, 2, 1.0) == ("6,7", None)
    assert place("4,5,6,7", 1, 1, 0.45) == ("5", pytest.approx(0.5))
    with pytest.raises(UnservedError, match="--device cpu"):
        place("0,1", 1, 1, 1.0)


@pytest.mark.parametrize(
    ("command", "named"),
    [
        (["/no/such/vllm"], "cannot run /no/such/vllm: No such file"),
        ([sys.executable, "-Sc", "raise ValueError('no room')"], "ValueError: no room; it ended with exit code 1"),
    ],
)
def test_a_command_that_fails_is_reported_with_its_cause(command, named):
    async def start():
        async with reach.started(Launch(command, {}), None, 900):
            pass

    with pytest.raises(LostError, match=named):
        asyncio.run(start())


@pytest.mark.parametrize(("seconds", "limit"), [(900, 900), (1, 600)])
def test_a_start_is_given_up_only_when_its_log_has_no_more_news(tmp_path, monkeypatch, caplog, seconds, limit):
    clock = SimpleNamespace(now=0, looks=0)

    async def cards(_):
        clock.looks += 1
        raise LostError("it does not listen")

    async def start():
        async with reach.started(Launch(["sh", "-c", 'exec cat "$0"', str(log)], os.environ), None, seconds):
            pass

    async def hang():
        starting = asyncio.create_task(start())
        lines = ["1% loaded", "2% loaded", "CUDAError: stuck", "12:00:01 waiting", "12:00:02 waiting"]
        with log.open("r+b", buffering=0) as pipe:
            for line, pause in zip(lines, [limit - 1, limit - 1, 1, limit - 1, 0], strict=True):
                pipe.write(f"{line}\n".encode())
                await asyncio.to_thread(wait_for, lambda line=line: f"vLLM: {line}" in caplog.messages)
                clock.now, looks = clock.now + pause, clock.looks
                await asyncio.to_thread(wait_for, lambda looks=looks: clock.looks > looks + 1)
            processes = psutil.Process().children(recursive=True)
            clock.now += 2
            with pytest.raises(LostError, match=f"nothing new for {limit} s.*CUDAError: stuck; 12:00:02 waiting"):
                await asyncio.wait_for(starting, 60)
        return [each for each in processes if each not in others]

    os.mkfifo(log := tmp_path / "log")
    caplog.set_level(logging.DEBUG, reach.logger.name)
    monkeypatch.setattr(reach, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(reach, "LOOK_SECONDS", 0.01)
    monkeypatch.setattr(reach.Client, "cards", cards)
    others = psutil.Process().children(recursive=True)
    processes = asyncio.run(hang())
    assert processes and wait_for(lambda: have_ended(processes))


def test_the_reason_for_giving_up_one_that_still_runs_is_kept(monkeypatch):
    async def lose():
        async with reach.started(Launch([sys.executable, "-Sc", "import time; time.sleep(600)"], {}), None, 900):
            raise LostError("it gave logprobs that are not finite")

    monkeypatch.setattr(reach.Client, "cards", lambda _: asyncio.sleep(0))
    with pytest.raises(LostError, match="not finite"):
        asyncio.run(lose())


@pytest.mark.slow
@pytest.mark.parametrize("end", ["the worker stops", "the keeper is killed"])
def test_no_process_stays_even_if_it_ignores_sigterm(tmp_path, end):
    async def start():
        async with reach.started(Launch([sys.executable, "-Sc", STUBBORN, str(tmp_path / "pid")], {}), None, 900):
            pass

    async def start_and_end():
        starting, note = asyncio.create_task(start()), tmp_path / "pid"
        server = psutil.Process(int(await asyncio.to_thread(wait_for, lambda: note.exists() and note.read_text())))
        processes = [server.parent(), server, *server.children()]
        starting.cancel() if end == "the worker stops" else processes[0].kill()
        await asyncio.wait_for(asyncio.gather(starting, return_exceptions=True), 30)
        return processes

    processes = asyncio.run(start_and_end())
    assert len(processes) == 3 and wait_for(lambda: have_ended(processes), 10)
