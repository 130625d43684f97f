"""A URL that libpq or redis-py takes is taken, and no message shows its password."""

import asyncio
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock
from urllib.parse import quote

import pytest
import trustme
from click.testing import CliRunner
from cryptography.hazmat.primitives import serialization

from tests.support.clusters import connect, fresh_environment
from tests.support.replicas import PASSWORD, port_of
from tinsmith.cli import main
from tinsmith_service.cluster.replica import SharedCalls
from tinsmith_service.local.postgres import Postgres
from tinsmith_service.local.program import Program, free_port
from tinsmith_store.connect import check_redis
from tinsmith_store.messaging import messages, replies
from tinsmith_store.process.settings import RedisSettings

pytestmark = pytest.mark.slow


def doctor(check, url):
    """Whether the check passed, and all that was said."""
    flag = {"database": "--database-url", "queue": "--redis-url"}[check]
    arguments = ["doctor", "--json", "--device=cpu", flag, url]
    with mock.patch("tinsmith_worker.doctor.service.running", lambda: "not looked for"):
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert PASSWORD[:4] not in result.output and PASSWORD[4:] not in result.output
    findings = json.loads(result.stdout) if result.exit_code < 2 else []
    return any((each["check"], each["state"]) == (check, "ok") for each in findings), result.output


@pytest.fixture(scope="module")
def postgres(backing):
    """The parts of a URL, for a server that also has a socket and IPv6."""
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o711)
        server = Postgres(folder / "db", folder / "log", PASSWORD, 20)
        server._command += ["--listen_addresses=127.0.0.1,::1", f"--unix_socket_directories={folder / 'db'}"]
        server.prepare()
        try:
            server.start().wait_until_ready()
            places = fresh_environment(backing) | {"TINSMITH_DATABASE_URL": server.url}
            connect(places, upgrade=True).db.engine.dispose()
            parts = {"port": port_of(server), "closed": free_port(), "socket": quote(str(folder / "db"), safe="")}
            yield parts | {"me": f"tinsmith:{PASSWORD}", "password": PASSWORD, "log": server.log}
        finally:
            server.kill()


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://{me}@127.0.0.1:{closed},127.0.0.1:{port}/tinsmith?target_session_attrs=read-write",
        "postgres://{me}@127.0.0.1:{closed},localhost:{port}/tinsmith?target_session_attrs=any&load_balance_hosts=random",
        "postgresql://{me}@[::1]:{closed},[::1]:{port}/tinsmith?target_session_attrs=primary",
        "postgresql://{me}@127.0.0.1:{closed},{socket}:{port}/tinsmith",
        "postgresql:///tinsmith?host=127.0.0.1,{socket}&port={closed},{port}&user=tinsmith&password={password}",
        "postgresql://{me}@:{port}?host={socket}&dbname=tinsmith&options=-c%20work_mem%3D8MB",
    ],
)
def test_libpqs_urls_are_taken(postgres, url):
    if "[::1]" in url and 'IPv6 address "::1", port' not in postgres["log"].read_text():
        pytest.skip("this machine has no IPv6")
    passed, said = doctor("database", url.format(**postgres))
    assert passed, said


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("postgresql://you:{password}@127.0.0.1:{port},127.0.0.1:{closed}/tinsmith", "password authentication failed"),
        ("postgresql://{me}@127.0.0.1:{port}/tinsmith?options=-cdefault_transaction_read_only%3Don", "read-only"),
        ("postgresql://{me}@127.0.0.1:{port}/tinsmith?ssl_mode=require", "ssl_mode"),
        ("postgresql://me:%zz{password}@127.0.0.1:{port}/tinsmith", "percent-encoded"),
        ("postgresql://me:%ff{password}@127.0.0.1:{port}/tinsmith", "UTF-8"),
        ("postgresql://me:a {password}@127.0.0.1:{port}/tinsmith", "spaces"),
        ("postgresql://me:a@{password}@127.0.0.1:{port}/tinsmith", "percent-encoded"),
        ("postgresql://127.0.0.1:{closed}/{password}@127.0.0.1/tinsmith", "percent-encoded"),
        ("postgresql://{me}@[::1:{port}/tinsmith", "expected a URL"),
        ("postgresql://{me}@127.0.0.1:{port},127.0.0.1:port/tinsmith", "expected a URL"),
    ],
)
def test_what_is_wrong_with_a_database_url_is_named(postgres, url, words):
    passed, said = doctor("database", url.format(**postgres))
    assert (passed, words in said) == (False, True), said


@pytest.fixture(scope="module")
def redis_server(cluster_programs):
    """The parts of a URL, for a server that also has a socket, and TLS that asks for a client's certificate."""
    with tempfile.TemporaryDirectory() as name:
        folder, authority, port, tls_port = Path(name), trustme.CA(), free_port(), free_port()
        issued = authority.issue_cert("127.0.0.1")
        (folder / "authorities").mkdir()
        authority.cert_pem.write_to_path(ca := folder / "authorities/ca.pem")
        subprocess.run(["openssl", "rehash", ca.parent], check=True)
        issued.cert_chain_pems[0].write_to_path(folder / "cert")
        issued.private_key_pem.write_to_path(folder / "key")
        key, lock = serialization.load_pem_private_key((folder / "key").read_bytes(), None), PASSWORD.encode()
        form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
        (folder / "locked").write_bytes(key.private_bytes(*form, serialization.BestAvailableEncryption(lock)))
        options = {"bind": "127.0.0.1", "port": port, "unixsocket": "socket", "requirepass": PASSWORD, "save": ""}
        options |= {"tls-port": tls_port, "tls-cert-file": "cert", "tls-key-file": "key", "tls-ca-cert-file": ca}
        words = [word for name, value in options.items() for word in (f"--{name}", str(value))]
        server = Program(
            "Redis", ["redis-server", *words], folder / "log", ready=(folder / "socket").exists, cwd=folder
        )
        try:
            server.start().wait_until_ready()
            plain, tls = (f":{PASSWORD}@127.0.0.1:{each}" for each in (port, tls_port))
            yield {"plain": plain, "tls": tls, "port": port, "folder": folder, "password": PASSWORD}
        finally:
            server.kill()


# In a process of its own, since a Celery worker cannot be stopped. It passes a message from its queue to all APIs.
ECHO = """
import sys, threading
from tinsmith_store.messaging import messages, queues, replies

app, apis, done = queues.make_app(sys.argv[1]), replies.to_apis(sys.argv[1]), threading.Event()

def echo(message):
    apis.send(replies.EVERYONE, message)
    apis.send("api", message)
    done.set()

queues.receive(app, "echo", echo)
queues.to_workers(sys.argv[1]).send("echo", messages.Progress("run"))
done.wait(60)
apis.flush()
"""


@pytest.mark.parametrize(
    "url",
    [
        "redis://{plain}/1?health_check_interval=1&socket_timeout=1.5&socket_connect_timeout=3&socket_keepalive=yes"
        "&retry_on_timeout=true&client_name=mine&lib_name=x&socket_read_size=4096&max_connections=1&timeout=5"
        "&decode_responses=True&encoding=utf-16&protocol=3&retry_on_error=x",
        "unix://default@{folder}/socket?db=2&password={password}",
        "rediss://{tls}?db=3&ssl_ca_path={folder}/authorities&ssl_certfile={folder}/cert&ssl_keyfile={folder}/locked"
        "&ssl_password={password}&ssl_cert_reqs=required&ssl_check_hostname=true&ssl_min_version=771",
    ],
    ids=["options", "socket", "tls"],
)
def test_redis_pys_urls_work_for_every_client(redis_server, url):
    url = url.format(**redis_server)
    check_redis(RedisSettings(url))

    async def exchange():
        heard, subscribed, calls = asyncio.Queue(), asyncio.Event(), SharedCalls(url)
        listening = asyncio.create_task(replies.listen(url, "api", heard.put_nowait, subscribed.set))
        await subscribed.wait()
        echo = await asyncio.create_subprocess_exec(sys.executable, "-P", "-c", ECHO, url)
        assert (await echo.wait(), await heard.get(), await heard.get()) == (0, *[messages.Progress("run")] * 2)
        while await calls.count("tenant", 0) < 2:
            await asyncio.sleep(0.02)
        listening.cancel()
        await asyncio.wait([listening])
        await calls._client.aclose()

    asyncio.run(asyncio.wait_for(exchange(), 90))


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("redis://{plain}?heath_check_interval=1", "'heath_check_interval' is not one"),
        ("redis://{plain}?health_check_interval={password}", "'health_check_interval'"),
        ("redis://{plain}?socket_read_size={password}", "'socket_read_size' must be a number"),
        ("redis://{plain}?ssl_cert_reqs=none", "needs rediss://"),
        ("rediss://{tls}?ssl_certfile={folder}/cert&ssl_keyfile={folder}/key", "certificate verify failed"),
    ],
)
def test_what_is_wrong_with_a_redis_url_is_named(redis_server, url, words):
    passed, said = doctor("queue", url.format(**redis_server))
    assert (passed, words in said) == (False, True), said
