import json
import os
import signal
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import boto3
import psutil
import psycopg
import pytest
import redis
from botocore.config import Config

from tinsmith.errors import TinsmithError
from tinsmith_service.local.backing import CREDENTIALS_FILE, LEAST_CONNECTIONS, Backing, connections_for
from tinsmith_service.local.program import Program

pytestmark = pytest.mark.slow


def s3_client(environment):
    session = boto3.Session(environment["AWS_ACCESS_KEY_ID"], environment["AWS_SECRET_ACCESS_KEY"])
    return session.client("s3", endpoint_url=environment["TINSMITH_S3_ENDPOINT_URL"], config=Config(proxies={}))


def test_servers_listen_on_loopback_only_and_show_no_secret(backing):
    path = backing.folder / CREDENTIALS_FILE
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    for program in (backing.postgres, backing.redis, backing.s3, backing.s3.master):
        process = psutil.Process(program.process.pid)
        assert {socket.laddr.ip for socket in process.net_connections() if not socket.raddr} == {"127.0.0.1"}
        assert not any(secret in " ".join(process.cmdline()) for secret in json.loads(path.read_text()).values())


def test_the_database_has_room_for_every_pool(backing):
    with psycopg.connect(backing.environment["TINSMITH_DATABASE_URL"]) as connection:
        assert connection.execute("SHOW max_connections").fetchone() == (str(connections_for(1, 2, 10)),)
    assert connections_for(1, 2, 10) == LEAST_CONNECTIONS
    assert connections_for(1, 100, 10) > 10 + 100 * 11


def test_a_folder_serves_one_cluster_at_a_time(backing):
    with pytest.raises(TinsmithError, match="another cluster is running"):
        Backing(backing.folder)


def test_a_crash_loses_only_what_redis_held(own_backing):
    environment, body = own_backing.environment, os.urandom(100_000)
    programs = (own_backing.s3, own_backing.postgres, own_backing.redis)
    connection = psycopg.connect(environment["TINSMITH_DATABASE_URL"], autocommit=True)
    connection.execute("CREATE TABLE kept AS SELECT 7")
    redis.Redis.from_url(environment["TINSMITH_REDIS_URL"]).set("lost", 1)
    s3_client(environment).put_object(Bucket="tinsmith", Key="blobs/kept", Body=body)
    for program in programs:
        program.kill()
    connection.close()
    # The threads end at once, and the servers must not end with them.
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda program: program.start(), programs))
    for program in programs:
        program.wait_until_ready()

    assert "automatic recovery in progress" in own_backing.postgres.log.read_text()
    with psycopg.connect(environment["TINSMITH_DATABASE_URL"]) as connection:
        assert connection.execute("SELECT * FROM kept").fetchall() == [(7,)]
    assert redis.Redis.from_url(environment["TINSMITH_REDIS_URL"]).dbsize() == 0
    assert s3_client(environment).get_object(Bucket="tinsmith", Key="blobs/kept")["Body"].read() == body


def test_a_program_that_ends_early_is_reported_with_its_log(tmp_path):
    program = Program("early", ["sh", "-c", "echo $REASON"], tmp_path / "log", {"REASON": "no room"}, lambda: False)
    with pytest.raises(TinsmithError, match=r"(?s)early did not start.*no room"):
        program.start().wait_until_ready()


@pytest.mark.parametrize(("on_term", "status"), [("exit 3", 3), ("", -signal.SIGKILL)])
def test_a_frozen_program_may_stop_in_order_and_is_killed_if_it_does_not(tmp_path, on_term, status):
    log, script = tmp_path / "log", f"trap '{on_term}' TERM; echo up; while :; do sleep 0.05; done"
    program = Program("frozen", ["sh", "-c", script], log, ready=lambda: bool(log.read_text()), stop_seconds=1)
    program.start().wait_until_ready().process.send_signal(signal.SIGSTOP)
    program.stop()
    assert program.process.returncode == status


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a process with its parent")
def test_a_program_dies_with_a_parent_that_is_killed(tmp_path):
    script = """
import os, pathlib, sys
from tinsmith_service.local.program import Program
log, user = pathlib.Path(sys.argv[1]), None if os.geteuid() else "nobody"
program = Program("child", ["sh", "-c", "echo up; exec sleep 60"], log, ready=lambda: bool(log.read_text()), user=user)
print(program.start().wait_until_ready().process.pid, flush=True)
os.kill(os.getpid(), 9)
"""
    pid = int(subprocess.run([sys.executable, "-c", script, tmp_path / "log"], stdout=subprocess.PIPE).stdout)
    deadline = time.monotonic() + 10
    with suppress(psutil.NoSuchProcess):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.01)
