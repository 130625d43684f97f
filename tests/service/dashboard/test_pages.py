"""The dashboard's routes over plain HTTP, in both modes: who may see and do what, and what they make of bad input."""

import csv
import io
import json
import re

import pytest
from sqlalchemy import update

import tinsmith
from tests.support.services import train
from tinsmith.v1.logs_pb2 import LogMetricsRequest
from tinsmith_service import dashboard
from tinsmith_store.tables import SignIn

PARTS = ("sign_in", "overview", "runs", "curves", "rollouts", "playground", "admin")
ROUTES = [(*route.methods, route.path) for part in PARTS for route in getattr(dashboard, part).router.routes]
GUARDED = [(verb, path) for verb, path in ROUTES if path != "/sign-in"]


@pytest.fixture(scope="module")
def service(each_service):
    return each_service


def compare(browser, model, other=None, **changes):
    fields = {"prompt": "Tin", "first": model, "second": other or model, "max_tokens": 16, "temperature": 1}
    return browser.send_form("/playground", **fields | changes)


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
    outsider, operator = visitor(service.new_key("bystander", "admin")), visitor(service.key)
    seen = {outsider: "", operator: ""}
    for verb, route in GUARDED:
        url = route.replace("{run_id}", trainer.model_id).replace("/playground/{comparison_id}", pair)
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
        "/runs": "search state tenant base_model offset",
        f"/runs/{run}": "metric operations errors checkpoints",
        f"/runs/{run}/curves": "span",
        f"/runs/{run}/rollouts": "step",
        "/compare": "run",
        "/admin/usage.csv": "from to tenant",
    }
    for value in ("\0", "-1", "9" * 19, "٣", "%'\"", "9999-12-31", "0001-01-01", "nan"):
        answers = [browser.get(url, params={name: value}) for url, own in names.items() for name in own.split()]
        answers += [compare(browser, team.model, **{name: value}) for name in ("first", "max_tokens", "temperature")]
        answers += [browser.get(f"/runs/{run}/curves", params={"span": s}) for s in (f"{value},,a", f",,{value}")]
        answers.append(browser.send_form("/admin/keys", role="member", name=value, days=value))
        assert [each.url for each in answers if each.status_code >= 500] == [], value
    assert [browser.get(url).status_code for url in ("/runs/%00", "/runs/%00/curves?span=,,a", "/playground/%00")] == [
        400
    ] * 3
    assert browser.post("/admin/keys", content=b"name=%ff").status_code == 400


def test_a_long_curve_is_merged_and_keeps_its_spike(service, visitor, team):
    run, values = team.new_run("long").model_id, [1e300 if step == 1234 else float(step) for step in range(3000)]
    with service.raw(team.key) as call:
        for start in range(0, 3000, 1000):
            points = [{"name": "a/b c", "step": at, "value": values[at]} for at in range(start, start + 1000)]
            call("LogMetrics", LogMetricsRequest(run_id=run, metrics=points))
    browser = visitor(team.key)
    merged, zoomed, none = browser.get(f"/runs/{run}/curves", params={"span": [",,a/b c", "7,8,a/b c", ",,x"]}).json()
    fives = [values[at : at + 5] for at in range(0, 3000, 5)]
    assert merged == [[5 * n + 4, sum(five) / 5, min(five), max(five)] for n, five in enumerate(fives)]
    assert (zoomed, none) == ([[7] * 4, [8] * 4], [])


def test_rollouts_are_paged_in_whole_groups(visitor, team):
    trainer, browser = team.new_run("groups"), visitor(team.key)
    interleaved = [tinsmith.Rollout([("action", "?")], n >= 72, group=str(n % 8)) for n in range(80)]
    unnamed = [tinsmith.Rollout([("context", prompt), ("action", "?")], n) for n, prompt in enumerate("abac")]
    for step, rollouts in enumerate([interleaved, unnamed]):
        trainer.log_rollouts(step, rollouts).result()

    def shown(**query):
        page = browser.get(f"/runs/{trainer.model_id}/rollouts", params=query).text
        return re.findall(r"mean reward ([\d.]+)", page), page.count("<article")

    assert [shown(step=0), shown(step=0, offset=6), shown()] == [(["0.1"] * 6, 60), (["0.1"] * 2, 20), (["1"], 4)]
    trainer.log_rollouts(1, [tinsmith.Rollout([("context", "b"), ("action", "!")], 5)]).result()
    assert (shown(), shown(step=2)) == ((["1", "3"], 5), ([], 0)), "a step that has grown is grouped anew"


def test_a_mistyped_address_is_a_page_for_browsers_only(visitor):
    page, error = visitor().get("/<b>", headers={"Accept": "text/html"}), visitor().get("/<b>")
    assert (page.status_code, "&lt;b&gt;" in page.text, error.json()["error"]["code"]) == (404, True, "not_found")


def test_the_order_is_random_and_a_vote_is_blind_and_final(service, visitor, team):
    path = train(team.new_run("candidate"), range(3)).save_weights_for_sampler("best").result().path
    browser, second = visitor(team.key), visitor(service.new_key(team.name))
    pairs = [compare(browser, path, team.model, prompt=f"Tin {n}").json()["go"] for n in range(24)]
    for pair in pairs:
        browser.send_form(pair, rater="one", choice="a")
    pair = next(pair for pair in pairs if "preferred" in browser.get(pair).text)
    assert browser.send_form(pair, rater="one", choice="b").status_code == 409
    assert "each rater needs a key" in browser.send_form(pair, rater="another", choice="a").text
    assert "Hidden until you vote" in second.get(pair).text
    assert second.send_form(pair, rater="two").status_code == 200
    assert second.send_form(pair, rater="two", choice="a").status_code == 409
    votes = [json.loads(line) for line in second.get("/playground/preferences.jsonl").text.splitlines()]
    assert {(vote["rater"], vote["model_a"]) for vote in votes} == {("one", path), ("one", team.model)}
    same = compare(browser, team.model, temperature=0).json()["go"]
    assert "neither can be preferred" in browser.send_form(same, rater="one", choice="a").text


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


def test_pages_show_a_runs_record_as_text_and_an_operator_no_settings_or_error(service, visitor, team):
    failed, going = team.new_run("old-name"), team.new_run("going")
    with pytest.raises(OSError), failed.record("<b>name", settings={"<b>rate": "<b>hidden"}, planned_steps=9):
        failed.log_metrics(4, {"loss": 1, "eval/loss": 1.25, "eval/<b>other": 7})
        raise OSError("<b>hidden")
    going.record(planned_steps=9)
    going.log_metrics(1, {"loss": 1}).result()
    browser = visitor(team.key)
    listed, page = browser.get("/runs").text, browser.get(f"/runs/{failed.model_id}").text
    for text in listed, page:
        assert "<b>" not in text
        assert all(each in text for each in ("&lt;b&gt;name", "4 of 9", ">failed<", "OSError: &lt;b&gt;hidden", "1.25"))
    assert "&lt;b&gt;rate" in page and "eval/&lt;b&gt;other" in page
    assert listed.count(" left<") == 1 and " left<" in browser.get(f"/runs/{going.model_id}").text
    watched = visitor(service.key).get(f"/runs/{failed.model_id}").text
    assert ">failed<" in watched and "&lt;b&gt;hidden" not in watched
