"""Tenants, quotas, keys, usage and the audit log."""

import csv
import io
import re

import pytest
from playwright.sync_api import expect

import tinsmith
from tests.support.pages import in_both_modes
from tests.support.services import train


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


def test_an_operator_makes_a_tenant_and_sets_its_quotas(service, client, open_page):
    open_page.refusals.append("400")
    page = open_page(service.key, "/admin/tenants")
    page.get_by_label("New tenant").fill("a b")
    page.keyboard.press("Enter")
    expect(page.locator("#new-tenant output")).to_contain_text("ASCII letters")
    expect(page.get_by_label("New tenant")).to_have_value("a b")
    page.get_by_label("New tenant").fill("0-lab")
    page.keyboard.press("Enter")
    page.get_by_label("open runs of 0-lab").fill("3")
    page.keyboard.press("Enter")
    expect(page.get_by_text("The quotas are saved.")).to_be_visible()
    quotas = {each.name: each.quotas for each in client.create_admin_client().list_tenants().result()}
    assert quotas["0-lab"] == tinsmith.Quotas(open_runs=3)


@in_both_modes
def test_usage_as_csv_has_no_formula(service, visitor, team):
    names = ["=1+1", " @SUM(A1)", 'a;=2,"b"\n-3']
    for name in names:
        key = team.client.create_admin_client().create_api_key(name=name).result().key
        with service.client(key) as client:
            train(client.create_lora_training_client(team.model, rank=4), [0])
    browser = visitor(team.key)
    rows = list(csv.DictReader(io.StringIO(browser.get("/admin/usage.csv").text)))
    assert {(row["key_name"], row["trained_tokens"]) for row in rows} == {
        (name, "45") for name in ("'=1+1", "' @SUM(A1)", "a;'=2,\"b\"\n'-3")
    }
    earlier = csv.DictReader(io.StringIO(browser.get("/admin/usage.csv?to=2020-01-01").text))
    assert not sum(int(row["trained_tokens"]) for row in earlier)
    assert re.search(r"Tokens per second</span><strong>2\.25<", browser.get("/").text)
