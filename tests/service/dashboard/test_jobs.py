"""The pages of detached jobs."""

import re
import time

import pytest
from playwright.sync_api import expect
from sqlalchemy import delete, update

import tinsmith
from tests.support.jobs import FOREVER, job_request, start
from tests.support.pages import MARKUP, in_both_modes
from tinsmith_store.tables import Job, JobLine

NEVER = 1e12


def held_job(service, key, name, **values):
    """A job that no runner takes up, whose row has the given values."""
    request = job_request(
        service.model, request_id=name, judge_question="hidden-setting", recipe="grpo", reward=["length"]
    )
    request.name, request.files[0].name = name, "hidden-file"
    with service.raw(key) as call:
        job_id = call("CreateJob", request).job.id
    with service.store.db.write() as session:
        session.execute(update(Job).filter_by(id=job_id).values({"state": "queued", "due_at": NEVER} | values))
    return job_id


@pytest.fixture(autouse=True)
def _no_job_is_left(service, team):
    yield
    jobs = team.client.create_job_client()
    ids = [jobs.cancel(job.id).id for job in jobs.list()]
    with service.store.db.write() as session:
        session.execute(delete(Job).where(Job.id.in_(ids), Job.due_at == NEVER))


@in_both_modes
def test_queued_jobs_have_places_and_a_member_cancels_one(service, open_page, visitor, team):
    first, second = (held_job(service, team.key, name) for name in ("first", MARKUP))
    reader = visitor(service.new_key(team.name, "read_only"))
    assert "Cancel" not in reader.get("/jobs").text + reader.get(f"/jobs/{first}").text
    assert reader.send_form(f"/jobs/{first}/cancel").status_code == 403
    page = open_page(service.new_key(team.name), "/jobs")
    expect(page.locator("tbody tr")).to_contain_text(["number 2 in your queue", "number 1 in your queue"])
    page.locator(f"#{first}").get_by_role("button", name="Cancel").click()
    expect(page.locator("tbody tr")).to_contain_text(["number 1 in your queue", "cancelled"])
    assert [job.queue_place for job in team.client.create_job_client().list()] == [1, None]
    page.get_by_label("State").select_option("queued")
    expect(page.locator("tbody tr")).to_have_count(1)
    page.goto(f"{page.url}&offset=75")
    expect(page.locator(".empty strong, .pager span")).to_have_text(["The list has 1, all on earlier pages"])
    page.get_by_role("link", name="Previous").click()
    page.get_by_role("link", name=MARKUP).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(f"{MARKUP} queued")
    assert page.url.endswith(f"/jobs/{second}")


def test_only_a_jobs_tenant_reads_its_log_settings_and_errors(service, open_page, visitor, team):
    error = tinsmith.BadRequestError("hidden-error").to_proto().SerializeToString()
    paused = held_job(service, team.key, "paused", error=error)
    failed = held_job(service, team.key, "broken", error=error, state="failed", ended_at=time.time(), log_lines=300)
    with service.store.db.write() as session:
        session.add_all(JobLine(job_id=failed, number=n, text=f"hidden-line {n}") for n in range(300))
    page = open_page(team.key, f"/jobs/{failed}")
    expect(page.locator("#error")).to_have_text("It failed: hidden-error")
    expect(page.locator("#settings dd")).to_contain_text(["hidden-setting", "hidden-file"])
    assert page.locator("#log pre").inner_text().splitlines() == [f"hidden-line {n}" for n in range(100, 300)]
    page.goto(f"/jobs/{paused}")
    expect(page.locator("#waiting")).to_have_text("It waits for another attempt, since hidden-error.")

    operator, outsider = visitor(service.key), visitor(service.new_key("bystander", "admin"))
    for path in ("/jobs", f"/jobs/{paused}", f"/jobs/{failed}"):
        text = operator.get(path).text
        assert (team.name in text, "hidden-" in text) == (True, False), path
    assert team.name not in outsider.get("/jobs").text and paused not in outsider.get("/jobs").text
    assert (
        outsider.get(f"/jobs/{paused}").status_code == outsider.send_form(f"/jobs/{paused}/cancel").status_code == 404
    )
    assert operator.send_form(f"/jobs/{paused}/cancel").json()["message"] == "The job is cancelled."


def test_a_job_that_is_held_up_does_not_read_as_running(service, open_page, team):
    held_job(service, team.key, "held", state="running", base_models=["away"])
    page = open_page(team.key, "/jobs")
    expect(page.locator("[data-label=State]")).to_have_text("waiting Waits for an operator to add the model away")


@pytest.mark.slow
def test_a_running_job_shows_its_progress_log_and_run(service, open_page, team):
    job_id = start(service, team.key, team.model, **FOREVER)
    page = open_page(team.key, "/jobs")
    expect(page.locator("[data-label=Steps]")).to_contain_text(re.compile(r"[1-9]\d* of 1,000,000"))
    run_id = team.client.create_job_client().get(job_id).run.training_run_id
    expect(page.locator("[data-label=Runs] a")).to_have_attribute("href", f"/runs/{run_id}")
    page.get_by_role("link", name="sft").click()
    expect(page.locator("#log pre")).to_contain_text("loss")
    expect(page.locator(f"#runs a[href='/runs/{run_id}']")).to_be_visible()
    page.get_by_role("button", name="Cancel job").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("sft cancelled")
    expect(page.locator("#result")).to_contain_text(team.client.create_job_client().get(job_id).path)
