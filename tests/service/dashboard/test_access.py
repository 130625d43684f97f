"""The dashboard's routes over plain HTTP, in both modes: who may see and do what, and what they make of bad input."""

import re

import pytest
from sqlalchemy import update

import tinsmith
from tests.support.jobs import job_request
from tests.support.pages import compare
from tests.support.services import batch, train
from tinsmith_service import dashboard
from tinsmith_store.tables import SignIn

ROUTES = [(*route.methods, route.path) for part in dashboard.PARTS for route in part.router.routes]
GUARDED = [(verb, path) for verb, path in ROUTES if path != "/sign-in"]


@pytest.fixture(scope="module")
def service(each_service):
    return each_service


def test_every_route_needs_a_session_and_every_form_its_token_and_origin(visitor, team):
    stranger, browser, other = visitor(), visitor(team.key), visitor(team.key)
    for verb, path in GUARDED:
        assert stranger.request(verb, path).status_code == (303 if verb == "GET" else 401), path
        if verb == "POST":
            own = {"csrf": browser.csrf}
            forged = [
                browser.post(path),
                browser.post(path, data={"csrf": other.csrf}),
                browser.post(path, data=own, headers={"Origin": "http://127.0.0.1:1"}),
                browser.post(path, data=own, headers={"Sec-Fetch-Site": "same-site"}),
            ]
            assert [answer.status_code for answer in forged] == [403] * 4, path
    assert stranger.post("/sign-in", data={"key": team.key}, headers={"Origin": "null"}).status_code == 403
    assert browser.get("/v1/runs").status_code == 401, "the cookie opens no other front end"
    assert "default-src 'self'" in browser.get("/").headers["content-security-policy"]


def test_a_session_is_secure_behind_tls_leads_nowhere_else_and_ends(service, visitor, team):
    for target in ("//example.invalid", "/\\example.invalid", "/\t/example.invalid", "javascript:1"):
        assert visitor().post("/sign-in", data={"key": team.key, "next": target}).json()["go"] == "/"
    proxied = {"Origin": service.http_url.replace("http:", "https:")}
    assert "Secure" in visitor().post("/sign-in", data={"key": team.key}, headers=proxied).headers["set-cookie"]
    browser = visitor(team.key)
    with service.store.db.write() as session:
        session.execute(update(SignIn).values(expires_at=1))
    assert browser.get("/").status_code == 303


def test_a_tenant_sees_only_its_own_and_an_operator_no_text_or_weights(service, visitor, team):
    trainer = train(team.new_run("hidden-name"), [0])
    trainer.log_rollouts(1, [tinsmith.Rollout([("action", "hidden-text")])]).result()
    path = trainer.save_state("hidden-checkpoint").result().path
    pair = compare(visitor(team.key), team.model, prompt="hidden-prompt").json()["go"]
    with service.raw(team.key) as call:
        job = call("CreateJob", job_request(team.model)).job
    with pytest.raises(tinsmith.BadRequestError, match="hidden-error"):
        trainer.forward_backward(batch(0), "hidden-error").result()
    [failure] = set(re.findall(r'href="/failures/([^"?]+)"', visitor(team.key).get("/failures").text))
    ids = {
        "run_id": trainer.model_id,
        "comparison_id": pair.rpartition("/")[2],
        "job_id": job.id,
        "failure_id": failure,
    }
    outsider, operator = visitor(service.new_key("bystander", "admin")), visitor(service.key)
    seen = {outsider: "", operator: ""}
    for verb, route in GUARDED:
        url = route.format(**ids)
        for browser in seen if verb == "GET" else ():
            answer = browser.get(url, params={"run": trainer.model_id} if url == "/compare" else {"span": ",,loss"})
            if (browser is outsider and (url != route or url == "/compare")) or url == pair:
                assert answer.status_code == 404, url
            else:
                assert answer.status_code == 200, url
                seen[browser] += answer.text
    assert not re.search(f"hidden-|{team.name}|{trainer.model_id}|Drain", seen[outsider])
    assert set(re.findall(r"hidden-\w+", seen[operator])) == {"hidden-name"}
    assert outsider.send_form(f"/runs/{trainer.model_id}/cancel").status_code == 404
    assert operator.send_form("/checkpoints/links", path=path).status_code == 404


def test_roles_hold_in_forms(service, visitor, team):
    run = team.new_run("run").model_id
    reader, member = (visitor(service.new_key(team.name, role)) for role in ("read_only", "member"))
    assert reader.send_form(f"/runs/{run}/cancel").status_code == compare(reader, team.model).status_code == 403
    for path in ("/admin/keys", "/admin/keys/revoke", "/admin/tenants", "/admin/quotas", "/workers/drain"):
        assert member.send_form(path, role="admin", tenant=team.name).status_code == 403, path
    assert "only an admin key can list keys" in member.get("/admin/keys").text.lower()


def test_no_value_in_a_query_or_form_breaks_a_page(service, visitor, team):
    browser, run = visitor(team.key), team.new_run("run").model_id
    names = {
        "/runs": "search state tenant base_model offset sort reverse flat group set column choosing run",
        f"/runs/{run}": "metric operations errors checkpoints",
        f"/runs/{run}/curves": "span",
        f"/runs/{run}/rollouts": "step",
        "/compare": "run by",
        "/failures": "source state offset",
        "/jobs": "state tenant offset",
        "/playground": "first second max_tokens temperature format awaiting voted",
        "/admin/keys": "tenant role",
        "/admin/tenants": "search",
        "/admin/usage.csv": "from to tenant",
    }
    for value in ("\0", "-1", "9" * 19, "٣", "%'\"", "9999-12-31", "0001-01-01", "nan"):
        answers = [
            browser.get(url, params={"run": run, name: value}) for url, own in names.items() for name in own.split()
        ]
        answers += [compare(browser, team.model, **{name: value}) for name in ("first", "max_tokens", "temperature")]
        answers += [browser.get(f"/runs/{run}/curves", params={"span": s}) for s in (f"{value},,a", f",,{value}")]
        answers.append(browser.send_form("/admin/keys", role="member", name=value, days=value))
        assert [each.url for each in answers if each.status_code >= 500] == [], value
    for url in ("/runs/%00", "/runs/%00/curves?span=,,a", "/playground/%00", "/jobs/%00", "/failures/%00"):
        assert browser.get(url).status_code == 400, url
    assert browser.post("/admin/keys", content=b"name=%ff").status_code == 400


def test_a_mistyped_address_is_a_page_for_browsers_only(visitor):
    page, error = visitor().get("/<b>", headers={"Accept": "text/html"}), visitor().get("/<b>")
    assert (page.status_code, "&lt;b&gt;" in page.text, error.json()["error"]["code"]) == (404, True, "not_found")
