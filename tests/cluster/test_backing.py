import json
import os
import stat
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import boto3
import psutil
import psycopg
import pytest
import redis
from botocore.config import Config

from tinsmith.errors import TinsmithError
from tinsmith_service.local.backing import CREDENTIALS_FILE, Backing, missing_programs


@pytest.fixture(scope="module")
def servers():
    if missing := missing_programs():
        refuse = pytest.fail if os.environ.get("TINSMITH_REQUIRE_CLUSTER") else pytest.skip
        refuse(f"not installed: {', '.join(missing)}; run .ci/install-services")
    # Not under pytest's own folder, which PostgreSQL's user cannot enter when the tests run as root.
    with tempfile.TemporaryDirectory() as folder:
        # What a first start leaves behind when it is cut short.
        (Path(folder) / "postgres/draft/base").mkdir(parents=True)
        with Backing(Path(folder)) as backing:
            yield backing


def s3_client(environment):
    session = boto3.Session(environment["AWS_ACCESS_KEY_ID"], environment["AWS_SECRET_ACCESS_KEY"])
    return session.client("s3", endpoint_url=environment["TINSMITH_S3_ENDPOINT_URL"], config=Config(proxies={}))


def test_servers_listen_on_loopback_only_and_show_no_secret(servers):
    path = servers.folder / CREDENTIALS_FILE
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    for program in (servers.postgres, servers.redis, servers.s3):
        process = psutil.Process(program.process.pid)
        assert {socket.laddr.ip for socket in process.net_connections() if not socket.raddr} == {"127.0.0.1"}
        assert not any(secret in " ".join(process.cmdline()) for secret in json.loads(path.read_text()).values())


def test_a_folder_serves_one_cluster_at_a_time(servers):
    with pytest.raises(TinsmithError, match="another cluster is running"):
        Backing(servers.folder)


def test_a_crash_loses_only_what_redis_held(servers):
    environment, body = servers.environment, os.urandom(100_000)
    programs = (servers.s3, servers.postgres, servers.redis)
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

    assert "automatic recovery in progress" in servers.postgres.log.read_text()
    with psycopg.connect(environment["TINSMITH_DATABASE_URL"]) as connection:
        assert connection.execute("SELECT * FROM kept").fetchall() == [(7,)]
    assert redis.Redis.from_url(environment["TINSMITH_REDIS_URL"]).dbsize() == 0
    assert s3_client(environment).get_object(Bucket="tinsmith", Key="blobs/kept")["Body"].read() == body
