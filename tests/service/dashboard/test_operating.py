"""What an operator does and sees in a browser when workers, keys or storage go away, and signing in under TLS."""

import asyncio
import ssl
import threading
from contextlib import contextmanager
from urllib.parse import urlsplit

import psycopg
import pytest
import trustme
from playwright.sync_api import expect

import tinsmith
from tests.support.deployment import wait_for
from tests.support.pages import in_both_modes
from tests.support.services import probe, train
from tinsmith_service.local.program import free_port

on_a_cluster = pytest.mark.parametrize("service", [pytest.param("cluster", marks=pytest.mark.slow)], indirect=True)


@pytest.mark.slow
@in_both_modes
def test_draining_a_worker_moves_its_run_and_the_runs_page_says_so(service, client, open_page, team):
    weights = probe(trainer := train(team.new_run("moved"), [0]))
    [worker] = client.create_admin_client().list_workers().result()
    page = open_page(service.key, url=service.http_urls[-1])
    row = page.locator("#workers").get_by_role("row").filter(has_text=worker.worker_id)
    row.get_by_role("button", name="Drain").click()
    expect(page.get_by_role("status").filter(has_text="handing its runs over")).to_be_visible()
    expect(row).to_have_count(0)
    expect(page.locator("#workers .badge")).to_have_text("ready")
    assert probe(trainer) == weights
    page.goto(f"/runs/{trainer.model_id}")
    expect(page.locator("#recoveries")).to_contain_text(f"drained worker {worker.worker_id}")
    expect(page.locator("#recoveries")).to_contain_text("Restored on")


@in_both_modes
def test_revoking_a_key_ends_its_pages_and_calls_on_every_replica(service, open_page, team):
    secret = team.client.create_admin_client().create_api_key(name="laptop").result().key
    theirs = open_page(secret, "/playground", url=service.http_urls[-1])
    theirs.get_by_label("Prompt").fill("A draft")
    page = open_page(team.key, "/admin/keys")
    row = page.get_by_role("row").filter(has_text="laptop")
    row.get_by_role("button", name="Revoke").press("Enter")
    expect(row).to_contain_text("revoked")
    assert row.evaluate("row => row.matches(':focus-within')"), "the keyboard goes on from where its button was"
    expect(theirs.get_by_role("heading", name="Sign in")).to_be_visible()
    for url in service.urls:
        client = tinsmith.ServiceClient(base_url=url, api_key=secret)
        with client, pytest.raises(tinsmith.AuthenticationError, match="revoked"):
            client.get_server_capabilities()


@in_both_modes
def test_while_files_cannot_be_stored_the_overview_says_what_a_run_waits_for(service, open_page, team):
    trainer, page = train(team.new_run("saving"), [0]), open_page(team.key)
    row = page.get_by_role("row").filter(has_text="saving")
    with service.fault("full-disk"):
        saving = trainer.save_state("held")
        expect(row).to_contain_text("stuck")
        expect(row).to_contain_text("No space left on device")
        expect(page.get_by_text("nothing is held up")).to_be_hidden()
    saving.result()
    expect(page.get_by_text("nothing is held up")).to_be_visible()


@contextmanager
def database_closed(cluster):
    name = cluster.environment["TINSMITH_DATABASE_URL"].rpartition("/")[2]
    with psycopg.connect(cluster.backing.environment["TINSMITH_DATABASE_URL"], autocommit=True) as connection:
        connection.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        try:
            connection.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s", [name])
            yield
        finally:
            connection.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")


@on_a_cluster
def test_while_the_database_is_down_pages_say_so_keep_their_forms_and_then_recover(service, open_page, team):
    open_page.refusals.append("503")
    page = open_page(team.key, "/admin/keys")
    page.get_by_label("Name").fill("patient")
    late = page.context.new_page()
    with database_closed(service):
        expect(page.locator("#stale")).to_contain_text("Waiting for the service's database")
        page.get_by_role("button", name="Create key").click()
        expect(page.locator("output.refused")).to_contain_text("Waiting for the service's database")
        late.goto("/runs")
        expect(late.get_by_role("heading", name="The service is waiting")).to_be_visible()
    expect(late.get_by_role("heading", name="Runs")).to_be_visible()
    expect(page.locator("#stale")).to_be_hidden()
    page.get_by_role("button", name="Create key").click()
    expect(page.get_by_role("row").filter(has_text="patient")).to_have_count(1)


@contextmanager
def replica_with_tls(cluster, pem):
    flags = [f"--http-port={(port := free_port())}", f"--grpc-port={free_port()}", f"--tls-cert={pem}"]
    api = cluster.program("secure-pages", "api", *flags, f"--tls-key={pem}").start()
    try:
        wait_for(lambda: f"https://127.0.0.1:{port}" in api.log.read_text())
        yield port
    finally:
        api.stop()


@contextmanager
def proxy_with_tls(service, pem):
    """It ends TLS and adds no header, so the service sees plain HTTP."""
    context, loop = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), asyncio.new_event_loop()
    context.load_cert_chain(pem)

    async def pump(source, sink):
        try:
            while data := await source.read(1 << 16):
                sink.write(data)
        finally:
            sink.close()

    async def relay(from_browser, to_browser):
        from_service, to_service = await asyncio.open_connection("127.0.0.1", urlsplit(service.http_url).port)
        await asyncio.gather(pump(from_browser, to_service), pump(from_service, to_browser), return_exceptions=True)

    threading.Thread(target=loop.run_forever, daemon=True).start()
    server = asyncio.run_coroutine_threadsafe(asyncio.start_server(relay, "127.0.0.1", 0, ssl=context), loop).result()
    try:
        yield server.sockets[0].getsockname()[1]
    finally:
        loop.call_soon_threadsafe(server.close)


@pytest.mark.parametrize(
    ("service", "with_tls"),
    [("embedded", proxy_with_tls), pytest.param("cluster", replica_with_tls, marks=pytest.mark.slow)],
    indirect=["service"],
)
def test_signing_in_acting_and_signing_out_under_tls(service, with_tls, open_page, team, tmp_path):
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "pem")
    with with_tls(service, pem) as port:
        page = open_page(team.key, "/admin/keys", url=f"https://127.0.0.1:{port}", ignore_https_errors=True)
        [cookie] = page.context.cookies()
        assert (cookie["secure"], cookie["httpOnly"]) == (True, True)
        page.get_by_label("Name").fill("sealed")
        page.get_by_role("button", name="Create key").click()
        expect(page.get_by_role("row").filter(has_text="sealed")).to_have_count(1)
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
        assert (page.context.cookies(), urlsplit(page.url).scheme) == ([], "https")
        page.close()
