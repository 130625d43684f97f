"""Tenants, quotas, keys, usage and the audit log."""

import codecs
import csv
import io
import re
from datetime import timedelta
from operator import itemgetter

import pytest
from playwright.sync_api import expect
from sqlalchemy import delete

import tinsmith
from tests.support.pages import in_both_modes
from tests.support.services import ADAM, batch, stored_bytes, train
from tinsmith_store.tables import AuditEvent, Tenant

pytestmark = pytest.mark.slow


def type_in(field, text):
    """Key by key, since a browser drops some keys in some kinds of field."""
    field.clear()
    field.press_sequentially(text)
    return field


def keys_of(client):
    return client.create_admin_client().list_api_keys().result()


def quotas_of(client, name):
    return next(each.quotas for each in client.create_admin_client().list_tenants().result() if each.name == name)


def tenants_seen_by(service, key):
    with service.client(key) as client:
        return [each.name for each in client.create_admin_client().list_tenants().result()]


def read_csv(data):
    return list(csv.DictReader(io.StringIO(data.decode("utf-8-sig"))))


def test_creating_and_revoking_a_key(service, open_page, team):
    page = open_page(team.key, "/admin/keys")
    page.get_by_label("Name").fill("laptop")
    page.get_by_role("button", name="Create key").click()
    secret, row = page.locator("output code").inner_text(), page.get_by_role("row").filter(has_text="laptop")
    expect(row).to_contain_text("active")
    theirs = open_page(secret)
    row.get_by_role("button", name="Revoke").click()
    expect(row).to_contain_text("revoked")
    expect(theirs.get_by_role("heading", name="Sign in")).to_be_visible()
    with service.client(secret) as client, pytest.raises(tinsmith.AuthenticationError, match="revoked"):
        client.get_server_capabilities()
    page.get_by_role("link", name="Audit log").click()
    expect(page.get_by_role("row").filter(has_text="key.revoke")).to_have_count(1)
    assert secret not in page.content()


def test_a_double_click_makes_one_key_whose_secret_outlasts_refreshes(service, open_page, team):
    page = open_page(team.key, "/admin/keys")
    create = page.get_by_role("button", name="Create key")
    create.click()
    secret = page.locator("output code").inner_text()
    expect(page.locator("#toast")).to_contain_text("is ready")
    # The second click of a double click, which came after the answer.
    create.dispatch_event("click", {"detail": 2})
    team.client.create_admin_client().create_api_key(name="elsewhere").result()
    expect(page.get_by_role("row").filter(has_text="elsewhere")).to_be_visible()
    expect(page.locator("output code")).to_have_text(secret)
    page.get_by_label("Name").fill("quick")
    create.dblclick()
    expect(page.get_by_role("row").filter(has_text="quick")).to_be_visible()
    assert [key.name for key in keys_of(team.client)] == ["quick", "elsewhere", "", ""]
    assert tenants_seen_by(service, page.locator("output code").inner_text()) == [team.name]


@pytest.mark.parametrize("revoked", [False, True], ids=["sent again", "revoked first"])
def test_a_lost_reply_leaves_no_stray_key(service, open_page, team, revoked):
    open_page.refusals.append("ERR_FAILED")
    page = open_page(team.key, "/admin/keys")

    def lose_reply(route):
        if route.request.method != "POST":
            return route.fallback()
        assert route.fetch(headers=route.request.all_headers()).ok
        return route.abort()

    page.route("**/admin/keys", lose_reply)
    page.get_by_label("Name").fill("laptop")
    page.keyboard.press("Enter")
    expect(page.locator("#new-key output")).to_contain_text("did not answer")
    page.unroute_all(behavior="wait")
    if revoked:
        team.client.create_admin_client().revoke_api_key(keys_of(team.client)[0].key_id).result()
    page.keyboard.press("Enter")
    assert tenants_seen_by(service, page.locator("output code").inner_text()) == [team.name]
    assert [key.name for key in keys_of(team.client) if not key.revoked_at] == ["laptop", ""]


def test_days_to_live_lose_no_characters(open_page, team):
    open_page.refusals.append("400")
    page = open_page(team.key, "/admin/keys")
    for text in ("2w", "0"):
        type_in(page.get_by_label("Days to live"), text).press("Enter")
        expect(page.locator("#new-key output")).to_contain_text(f"“Days to live” is '{text}'; it must be a whole")
    type_in(page.get_by_label("Days to live"), "14").press("Enter")
    expect(page.locator("output code")).to_be_visible()
    made, _ = keys_of(team.client)
    assert round((made.expires_at - made.created_at) / timedelta(hours=1)) == 14 * 24


def test_a_new_tenant_leads_to_its_own_admin_key_and_an_old_one_is_refused(service, open_page, team, tenant_name):
    open_page.refusals += ["400", "409"]
    page = open_page(service.key, "/admin/tenants")
    for name, words in [("a b", "ASCII letters"), (team.name, f"There is already a tenant '{team.name}'")]:
        type_in(page.get_by_label("New tenant"), name).press("Enter")
        expect(page.locator("#new-tenant output")).to_contain_text(words)
        expect(page.get_by_label("New tenant")).to_have_value(name)
    type_in(page.get_by_label("New tenant"), tenant_name).press("Enter")
    expect(page.locator("#keyless")).to_contain_text(tenant_name)
    page.get_by_role("button", name="Create key").click()
    with service.client(page.locator("output code").inner_text()) as theirs:
        assert [(key.tenant, key.role, key.operator) for key in keys_of(theirs)] == [(tenant_name, "admin", False)]


def test_an_operators_key_is_made_only_on_purpose(service, client, open_page, visitor, tenant_name):
    assert "choose the tenant" in visitor(service.key).send_form("/admin/keys", role="admin").text
    page = open_page(service.key, "/admin/keys?tenant=admin&role=admin")
    warning = page.get_by_text("This will be an operator's key")
    expect(page.get_by_label("For tenant")).to_have_value("")
    expect(warning).to_be_hidden()
    page.get_by_label("Name").fill(tenant_name)
    page.get_by_label("For tenant").select_option("admin")
    expect(warning).to_be_visible()
    page.get_by_role("button", name="Create operator's key").click()
    expect(page.get_by_role("row").filter(has_text=tenant_name).locator("[data-label=Role]")).to_have_text("operator")
    assert [key.operator for key in keys_of(client) if key.name == tenant_name] == [True]


@pytest.fixture
def add_tenants(service):
    """Their names begin with zz-, and they are gone afterwards."""

    def add_tenants(*names):
        with service.store.db.write() as session:
            session.add_all(Tenant(id=name, name=name) for name in names)

    yield add_tenants
    with service.store.db.write() as session:
        session.execute(delete(AuditEvent).where(AuditEvent.tenant_id.startswith("zz-")))
        session.execute(delete(Tenant).where(Tenant.id.startswith("zz-")))


def test_every_tenant_can_be_chosen_and_found(service, open_page, add_tenants):
    add_tenants(*(f"zz-{number:04}" for number in range(1001)))
    page = open_page(service.key, "/admin/keys")
    expect(page.get_by_role("option", name="zz-1000")).to_have_count(2)
    for path in ("/admin/usage", "/admin/audit"):
        page.goto(path)
        expect(page.get_by_role("option", name="zz-1000")).to_have_count(1)
    page.goto("/admin/tenants")
    type_in(page.get_by_label("Find a tenant"), "ZZ-1000").press("Enter")
    expect(page.get_by_label("Open runs of zz-1000")).to_be_visible()


def test_an_unsaved_edit_is_not_lost_to_paging_or_to_a_new_tenant(service, client, open_page, add_tenants):
    add_tenants(*(f"zz-{number:02}" for number in range(50)))
    page, questions = open_page(service.key).context.new_page(), []
    page.on("dialog", lambda dialog: (questions.append(dialog.type), dialog.dismiss()))
    page.goto("/admin/tenants?search=zz-")
    page.get_by_role("link", name="Next").click()
    field = page.get_by_label("Open runs of zz-49")
    expect(field).to_be_visible()
    page.wait_for_load_state()
    type_in(field, "7")
    page.get_by_role("link", name="Skip to the content").press("Enter")
    with page.expect_event("dialog"):
        page.evaluate("history.go(-2)")
    add_tenants("zz-")
    expect(page.get_by_text("50 of 51")).to_be_visible()
    expect(field).to_have_value("7")
    field.press("Enter")
    expect(field).to_be_hidden()
    assert (quotas_of(client, "zz-49").open_runs, questions) == (7, ["beforeunload"])


def test_quotas_are_read_in_the_clis_units_or_refused(service, client, open_page, team):
    open_page.refusals.append("400")
    page = open_page(service.key, f"/admin/tenants?search={team.name}")
    tokens, storage, runs = (page.get_by_label(f"{words} of") for words in ("Tokens per day", "Storage", "Open runs"))
    type_in(tokens, "50M"), type_in(storage, "20GiB")
    for text in ("8 or so", "1.000"):
        type_in(runs, text).press("Enter")
        expect(page.locator("tbody output")).to_contain_text(f"Open runs: '{text}' is not a whole amount")
    assert quotas_of(client, team.name) == tinsmith.Quotas()
    type_in(runs, "1000").press("Enter")
    expect(runs).to_have_value("1k")
    assert quotas_of(client, team.name) == tinsmith.Quotas(50_000_000, open_runs=1000, storage_bytes=20 << 30)
    page.reload()
    assert (tokens.input_value(), storage.input_value()) == ("50M", "20GiB")
    tokens.clear()
    type_in(storage, "none").press("Enter")
    expect(page.locator("#toast")).to_contain_text("are saved")
    assert quotas_of(client, team.name) == tinsmith.Quotas(open_runs=1000)


@pytest.mark.parametrize("live", [True, False], ids=["refreshed meanwhile", "not refreshed"])
def test_saving_one_quota_keeps_another_that_was_changed_elsewhere(service, client, open_page, team, live):
    admin = client.create_admin_client()
    admin.set_quotas(team.name, tokens_per_day=100).result()
    page = open_page(service.key, f"/admin/tenants?search={team.name}")
    if not live:  # A hidden tab does not refresh.
        page.add_init_script("Object.defineProperty(document, 'hidden', {value: true})")
        page.reload()
    runs = type_in(page.get_by_label("Open runs of"), "3")
    admin.set_quotas(team.name, tokens_per_day=200).result()
    expect(page.get_by_label("Tokens per day of")).to_have_value("200" if live else "100")
    runs.press("Enter")
    expect(page.locator("#toast")).to_contain_text("are saved")
    assert quotas_of(client, team.name) == tinsmith.Quotas(tokens_per_day=200, open_runs=3)


def test_of_two_edited_rows_the_unsaved_one_is_marked(service, client, open_page, tenant_name):
    names = [client.create_admin_client().create_tenant(tenant_name + end).result().name for end in "ab"]
    page = open_page(service.key, f"/admin/tenants?search={tenant_name}", viewport={"width": 380, "height": 2000})
    saved, unsaved = (page.locator(f"#tenant-{name}") for name in names)
    for row in (saved, unsaved):
        row.get_by_label("Open runs of").fill("5")
        for each in (row.get_by_text("not saved"), row.get_by_role("button", name="Save")):
            expect(each).to_be_in_viewport(ratio=0.99)
    saved.get_by_role("button", name="Save").click()
    expect(page.locator("#toast")).to_have_text(f"The quotas of {names[0]} are saved.")
    expect(saved.get_by_text("not saved")).to_be_hidden()
    expect(unsaved.get_by_text("not saved")).to_be_visible()
    expect(unsaved.get_by_label("Open runs of")).to_have_value("5")
    assert [quotas_of(client, name).open_runs for name in names] == [5, None]
    unsaved.get_by_role("button", name="Undo").click()
    expect(unsaved.get_by_label("Open runs of")).to_have_value("")


@in_both_modes
def test_usage_stands_beside_its_quota_as_it_is_enforced(service, open_page, team):
    team.rest.release_training_run(team.new_run("released").model_id).result()
    trainer = train(team.new_run("open"), [0])
    with service.client(service.key) as operator:
        limits = {"tokens_per_day": 100, "open_runs": 1, "queued_tokens": 1000, "storage_bytes": 1 << 30}
        operator.create_admin_client().set_quotas(team.name, **limits).result()
    member = open_page(service.new_key(team.name), "/admin/usage")
    row = member.locator("#quotas tbody tr")

    def cell(words):
        return row.locator(f"[data-label='{words}']")

    with service.worker_frozen():
        trainer.forward_backward(batch(1), "cross_entropy").future()
        waiting = trainer.optim_step(ADAM)
        trainer._writer.flush()
        expect(cell("Queued tokens")).to_have_text("46 of 1k")
        expect(cell("Tokens per day")).to_have_text("90 of 100")
    waiting.result()
    expect(cell("Queued tokens")).to_have_text("0 of 1k")
    expect(cell("Tokens per day").locator(".near-limit")).to_have_text("90 of 100")
    with pytest.raises(tinsmith.QuotaExceededError, match="90 are used"):
        trainer.forward(batch(2), "cross_entropy").result()
    expect(cell("Open runs").locator(".at-limit")).to_have_text("1 of 1")
    with pytest.raises(tinsmith.QuotaExceededError, match="1 are open"):
        team.new_run("refused")
    expect(cell("Storage").get_by_title(f"{stored_bytes(team.client):,} of {1 << 30:,}")).to_contain_text("KiB of 1GiB")
    for page in (member, open_page(service.key, f"/admin/tenants?search={team.name}")):
        expect(page.locator("tbody .badge").first).to_have_text("at limit")
    expect(page.locator("#full")).to_contain_text("at a limit")
    member.get_by_role("link", name="Tenants and quotas").click()
    expect(member.locator("tbody tr")).to_contain_text(["90 of 100"])


def test_the_export_is_what_is_on_screen(service, open_page, team, tenant_name):
    for tenant in (team.name, tenant_name):
        with service.client(service.new_key(tenant, "admin")) as admin:
            key = admin.create_admin_client().create_api_key(name="Zoë 李").result().key
        with service.client(key) as client:
            train(client.create_lora_training_client(team.model, rank=4), [0])
    page = open_page(service.key, "/admin/usage")

    def export():
        with page.expect_download() as started:
            page.get_by_role("link", name="Export CSV").click()
        data = started.value.path().read_bytes()
        assert data.startswith(codecs.BOM_UTF8)
        columns = itemgetter("tenant", "key_name", "trained_tokens", "from", "to")
        return started.value.suggested_filename, [*map(columns, read_csv(data))]

    page.get_by_label("To", exact=True).fill("2999-12-31")
    page.get_by_label("Tenant").select_option(team.name)
    name, rows = export()
    assert name == f"usage-{team.name}-start-to-2999-12-31.csv"
    assert rows == [(team.name, "Zoë 李", "45", "start", "2999-12-31")]
    page.get_by_label("From").fill("2020-01-01")
    page.get_by_label("To", exact=True).fill("2020-01-31")
    expect(page.locator("#by-key h2")).to_contain_text("from 2020-01-01 to 2020-01-31")
    expect(page.locator("#by-key tbody [data-label='Trained tokens']")).to_have_text(["0"])
    assert export()[1] == [(team.name, "Zoë 李", "0", "2020-01-01", "2020-01-31")]


def test_bad_days_keep_the_form_and_say_what_is_wrong(open_page, team):
    page = open_page(team.key, "/admin/usage?from=2020-02-30")
    first, last, alert = (
        page.get_by_label("From"),
        page.get_by_label("To", exact=True),
        page.locator("main [role=alert]"),
    )
    export = page.get_by_role("link", name="Export CSV")
    expect(alert).to_have_text("“From” is '2020-02-30', which is not a day such as 2026-01-31.")
    expect(first).to_have_value("2020-02-30")
    first.fill("2020-03-01")
    last.fill("2020-02-01")
    for _ in range(2):
        expect(alert).to_have_text("“From” is 2020-03-01, which is after “To”, 2020-02-01.")
        expect(export).to_be_hidden()
        assert (first.input_value(), last.input_value()) == ("2020-03-01", "2020-02-01")
        page.reload()
    last.press("Backspace")
    expect(page.get_by_text("One of the days is incomplete")).to_be_visible()
    expect(export).to_be_hidden()
    last.fill("2020-03-01")
    expect(export).to_be_visible()


@in_both_modes
def test_no_value_in_an_address_or_form_breaks_a_page(service, visitor, team):
    operator = visitor(service.key)
    names = {"usage": "tenant from to offset", "tenants": "search offset", "keys": "tenant role", "audit": "tenant"}
    for value in ("\0", "9" * 19, "999", "%'\"\n", "9999-12-31", "0001-01-01"):
        answers = [
            operator.get(f"/admin/{page}", params={name: value}) for page in names for name in names[page].split()
        ]
        answers.append(operator.send_form("/admin/quotas", tenant=team.name, open_runs=value))
        assert [each.url for each in answers if each.status_code >= 500] == [], value


def test_the_audit_log_names_keys(service, open_page, team):
    with service.client(
        team.client.create_admin_client().create_api_key(role="admin", name="lead").result().key
    ) as own:
        admin = own.create_admin_client()
        admin.revoke_api_key(admin.create_api_key(name="laptop").result().key_id).result()
    page = open_page(team.key, "/admin/audit")
    revoked, created = (page.get_by_role("row").filter(has_text=action) for action in ("key.revoke", "tenant.create"))
    expect(revoked.locator("[data-label=By]")).to_contain_text("lead key-")
    expect(revoked.locator("[data-label=Target]")).to_contain_text("laptop key-")
    expect(created.locator("[data-label=By]")).to_have_text("first-admin operator")


@in_both_modes
def test_usage_as_csv_has_no_formula(service, visitor, team):
    names = ["=1+1", " @SUM(A1)", 'a;=2,"b"\n-3']
    for name in names:
        key = team.client.create_admin_client().create_api_key(name=name).result().key
        with service.client(key) as client:
            train(client.create_lora_training_client(team.model, rank=4), [0])
    browser = visitor(team.key)
    rows = read_csv(browser.get("/admin/usage.csv").content)
    assert {(row["key_name"], row["trained_tokens"]) for row in rows} == {
        (name, "45") for name in ("'=1+1", "' @SUM(A1)", "a;'=2,\"b\"\n'-3")
    }
    earlier = read_csv(browser.get("/admin/usage.csv?to=2020-01-01").content)
    assert not sum(int(row["trained_tokens"]) for row in earlier)
    assert re.search(r"Tokens per second</span><strong>2\.25<", browser.get("/").text)
