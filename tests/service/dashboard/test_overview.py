"""The overview gives no all-clear when something has failed or is held up."""

import re
import shutil
import time

import pytest
from playwright.sync_api import expect
from sqlalchemy import select, update

import tinsmith
from tests.support.jobs import job_request
from tests.support.pages import MARKUP, in_both_modes
from tests.support.services import PROBE, Service
from tinsmith.v1 import jobs_pb2, runs_pb2
from tinsmith_store.tables import Job, Run, SampleWait, Tenant


def failures(page):
    return page.locator("#failures li")


def refuse_save(trainer, name):
    with pytest.raises(tinsmith.BadRequestError) as refusal:
        trainer.save_state(name).result()
    return refusal.value


def end_as_failed(service, team, run_id, reason):
    with service.raw(team.key) as call:
        ending = runs_pb2.RecordEndingRequest(run_id=run_id, ending=runs_pb2.RUN_ENDING_FAILED, reason=reason)
        call("RecordEnding", ending)


@in_both_modes
def test_failed_samples_show_on_the_overview_and_their_runs_page(service, open_page, team):
    page = open_page(team.key, url=service.http_urls[-1])
    expect(page.locator("#failures")).to_contain_text("None in the last day")
    spoiled = team.client.create_sampling_client(service.damage(team.new_run("mine").save_state("s").result().path))
    for _ in range(3):
        with pytest.raises(tinsmith.InternalServerError):
            spoiled.compute_logprobs(PROBE).result()
    with pytest.raises(tinsmith.BadRequestError):
        team.client.create_sampling_client(base_model=team.model).compute_logprobs([1, 987654]).result()
    expect(page.locator("#failed")).to_have_text(re.compile(r"3\s*and 1 refused"))
    expect(failures(page).first).to_contain_text(re.compile(r"refused sample.*987654", re.S))
    failures(page).get_by_role("link", name="mine").first.click()
    expect(page.locator("#trouble .bad")).to_have_text("3 samples failed.")
    expect(page.locator("#errors")).to_contain_text("is damaged")
    expect(page.locator("#errors")).not_to_contain_text("987654")


def test_a_failures_link_opens_its_whole_error_however_many_are_newer(open_page, team, service):
    trainer, reason = team.new_run("crashed"), f"{MARKUP} {'because ' * 200}of this"
    first = refuse_save(trainer, "the first")
    end_as_failed(service, team, trainer.model_id, reason)
    page = open_page(team.key)
    links = failures(page).locator("a:has(strong)").evaluate_all("links => links.map(each => each.href)")
    noisy = team.new_run("noisy")
    for number in range(30):
        refuse_save(trainer if number < 6 else noisy, f"number {number}")
    end_as_failed(service, team, trainer.model_id, reason)
    for link, message in zip(links, [reason, first.message], strict=True):
        page.goto(link)
        expect(page.locator("#message")).to_have_text(message)
    page.goto("/")
    page.get_by_role("link", name="31 operations refused").click()
    page.get_by_role("link", name="Next").click()
    expect(page.locator("main li").last).to_contain_text("the first")
    page.get_by_label("What").select_option("run")
    page.get_by_label("State").select_option("failed")
    expect(page.locator("main li")).to_have_text([re.compile("crashed")])


@in_both_modes
def test_an_operator_sees_that_things_failed_but_not_what_they_said(service, open_page, visitor, team):
    trainer, secret = team.new_run("theirs"), "987654"
    refuse_save(trainer, f"not {secret}")
    with pytest.raises(tinsmith.BadRequestError):
        trainer.save_weights_and_get_sampling_client().compute_logprobs([1, int(secret)]).result()
    end_as_failed(service, team, trainer.model_id, secret)
    page, owner, stranger = open_page(service.key), visitor(team.key), visitor(service.new_key("stranger", "admin"))
    theirs = failures(page).filter(has_text=team.name)
    expect(theirs).to_contain_text(["only its tenant is told why"] * 3)
    links = theirs.locator("a:has(strong)").evaluate_all("links => links.map(each => each.pathname)")
    for path in ["/", "/failures", f"/runs/{trainer.model_id}", *links]:
        assert secret in owner.get(path).text
        assert page.goto(path).ok and secret not in page.content()
    assert [stranger.get(path).status_code for path in links] == [404] * 3
    assert trainer.model_id not in stranger.get("/failures").text
    assert [owner.get(path).status_code for path in ("/failures/%00", "/failures?source=%00")] == [400] * 2


@pytest.mark.slow
def test_a_failed_job_is_listed_in_place_of_its_run_unless_that_fails_later(service, open_page, visitor, team):
    with service.raw(team.key) as call:
        job = call("CreateJob", job_request(team.model, size=9)).job
        call("UploadJobData", jobs_pb2.UploadJobDataRequest(job_id=job.id, data=b"not json\n"))
    page = open_page(team.key)
    failures(page).get_by_role("link", name="job", exact=True).click()
    expect(page.locator("#message")).to_contain_text("rows.jsonl")
    expect(open_page(service.key, f"/failures/{job.id}").locator("#message")).to_contain_text("only its tenant")

    run_id, browser = team.new_run("taken over").model_id, visitor(team.key)
    end_as_failed(service, team, run_id, "it broke again")
    for seconds_after_the_job, is_listed in (1, True), (-1, False):
        with service.store.db.write() as session:
            ended_at = session.get(Job, job.id).ended_at + seconds_after_the_job
            session.execute(update(Run).filter_by(id=run_id).values(job_id=job.id, ended_at=ended_at))
        assert ("it broke again" in browser.get("/failures").text) == is_listed
        assert "it broke again" in browser.get(f"/failures/{run_id}").text


@in_both_modes
def test_a_frozen_worker_is_not_ready_and_the_samples_that_wait_for_it_are_stuck(service, open_page, team):
    sampler = team.client.create_sampling_client(base_model=team.model)
    sampler.compute_logprobs(PROBE).result()
    page, overseer = open_page(team.key, url=service.http_urls[-1]), open_page(service.key)
    expect(page.locator("#stuck")).to_contain_text("nothing is held up")
    expect(overseer.locator("#workers .badge")).to_have_text("ready")
    with service.worker_frozen():
        service.date_reports(1000)
        waiting = sampler.compute_logprobs(PROBE)
        expect(page.locator("#stuck")).to_contain_text("some work has waited")
        expect(page.locator("#wait strong")).to_have_text(re.compile(r"\d s"))
        service.date_reports(-11)
        expect(page.locator("#stuck")).to_contain_text("0 runs, 1 sample")
        expect(page.locator("#trouble")).to_contain_text(re.compile(r"is stuck\.\s+It has waited .* has not reported"))
        expect(overseer.locator("#workers .badge")).to_have_text("silent")
        expect(overseer.locator("#trouble")).to_contain_text(f"Sent by {team.name}")
        waiting.cancel()
        expect(page.locator("#stuck")).to_contain_text("new work may have to wait")
    expect(overseer.locator("#workers .badge")).to_have_text("ready")
    expect(page.locator("#stuck")).to_contain_text("nothing is held up")
    expect(page.locator("#failures")).to_contain_text("None in the last day")


def test_slow_samples_on_another_replica_show_to_their_tenant_until_it_dies(service, open_page, team, visitor):
    with service.store.db.write() as session:
        tenant_id, now = session.scalar(select(Tenant.id).filter_by(name=team.name)), time.time()
        wait = {"samples": 2, "since": now - 7200, "expires_at": now + 600}
        session.add(SampleWait(replica="other", tenant_id=tenant_id, base_model=team.model, **wait))
    try:
        page = open_page(team.key)
        expect(page.locator("#trouble")).to_contain_text(
            re.compile(r"2 samples .* are open\.\s+The oldest has waited 2 h")
        )
        expect(page.locator("#stuck")).to_contain_text("some work has waited 2 h")
        assert "nothing is held up" in visitor(service.new_key("stranger")).get("/").text
    finally:
        with service.store.db.write() as session:
            session.execute(update(SampleWait).filter_by(replica="other").values(expires_at=0))
    expect(page.locator("#stuck")).to_contain_text("nothing is held up")


@pytest.mark.slow
def test_a_killed_worker_and_a_model_that_no_longer_loads_are_failures(open_page, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    with Service(str(folder), tmp_path / "home") as service:
        page = open_page(service.key, url=service.http_url)
        expect(page.locator("#workers .badge")).to_have_text("ready")
        with service.fault("slow-join"):
            service.date_reports(1000)
            service.kill_worker()
            expect(failures(page)).to_contain_text(["died"])
            expect(page.locator("#workers .badge")).to_have_count(0)
            (folder / "config.json").write_text("{")
        failures(page).filter(has_text="cannot load its model").first.get_by_role("link").click()
        expect(page.locator("#message")).to_contain_text("config")
        page.close()


def test_a_narrow_window_keeps_the_workers_button_in_sight(service, open_page):
    page = open_page(service.key, viewport={"width": 380, "height": 800})
    button = page.get_by_role("button", name="Drain").bounding_box()
    assert button["x"] + button["width"] <= 380 == page.evaluate("document.documentElement.scrollWidth")
