"""The board in a real browser, against a real server."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.browser import PHONE, log_in, overflows, press, refreshed, widen_the_font
from tests.installation import OWNER, PASSWORD, Installation
from tests.needs import eventually

STALE = "This board is out of date"


def ack(server, worker, epoch, **said):
    body = {"worker_id": worker["worker_id"], "enforced_epoch": epoch, "believes_stopped": True}
    server.post("/acks", worker["token"], **body | said)


def row(page, worker):
    return page.locator(f"#worker-{worker['id']}")


@contextmanager
def pasted(snippet, output):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with output.open("w") as log:
        shell = subprocess.Popen(["sh", "-c", snippet], env=env, stdout=log, start_new_session=True)
    try:
        yield
    finally:
        os.killpg(shell.pid, signal.SIGKILL)
        shell.wait()


def test_a_first_run_under_a_sub_path_leads_to_a_real_worker_that_pauses_and_resumes(tmp_path, visit):
    server, output = Installation(tmp_path, empty=True), tmp_path / "worker.log"
    server.env["FLEETCONTROL_PUBLIC_URL"] = f"{server.url}/control"
    with server:
        page = visit(server, re.search(r"/control/welcome/\S+", server.log.read_text())[0], user=None)
        asked = []
        page.on("request", lambda request: asked.append(request.url))
        page.get_by_label("Username").fill(OWNER)
        for box in page.get_by_label("New password").all():
            box.fill(PASSWORD)
        press(page, "Create the account")
        page.get_by_label("Name of the scope").fill("fleet:first")
        press(page, "Add the scope and get a token")
        expect(page.locator("#arrivals")).to_contain_text("Waiting for the first worker")
        with pasted(page.locator("#snippet").text_content(), output):
            expect(page.locator("#arrivals")).to_contain_text("first-worker")
            expect(page.locator("#arrivals")).to_be_in_viewport(ratio=1)
            eventually(output.read_text)
            press(page, "Overview")
            press(page, "Pause fleet:first")
            press(page, "Provider incident")
            expect(page.locator("#lead")).to_contain_text("0 of 1 unaccounted for; 1 says it stopped")
            printed = output.read_text()
            press(page, "Resume")
            page.get_by_label("Reason").fill("all is well")
            assert output.read_text() == printed
            press(page, "Resume")
            eventually(lambda: output.read_text() != printed)
        press(page, "Log out")
        expect(page).to_have_url(f"{server.url}/control/login")
        page.close()
    assert [address for address in asked if not address.startswith(f"{server.url}/control/")] == []


def test_rows_change_under_ticks_typing_focus_and_scroll_without_moving_them(shared_server, visit):
    server, scope = shared_server, shared_server.scope()
    token = server.join_token(scope)
    workers = [server.post("/workers", token, worker_id=f"w{number:02}") for number in range(55)]
    ticked, focused, selected = workers[0], workers[10], workers[45]
    epoch = server.publish(scope)["stop_epoch"]
    page = visit(server, f"/scopes/{scope}")
    page.locator("#search").fill("half a sear")
    row(page, ticked).get_by_role("checkbox").check()
    page.get_by_label("How do you know").fill("half a reas")
    row(page, focused).get_by_role("checkbox").focus()
    where = "() => [scrollY, document.activeElement.id]"
    page.evaluate("scrollTo(0, 700)")
    before = page.evaluate(where)
    for worker in (ticked, focused, *workers[2:6]):
        ack(server, worker, epoch)
    expect(page.locator("#lead")).to_contain_text("49 of 55 unaccounted for")
    expect(row(page, focused)).to_contain_text("says it stopped")
    assert page.evaluate(where) == before
    shown = page.locator("#rows tbody a").all_inner_texts()
    # The others that have answered are alike, and share a line. Those in use keep their own.
    assert (shown[:2], shown[-3:]) == (["w01", "w06"], ["w*", "w00", "w10"])

    row(page, selected).get_by_role("link").select_text()
    for worker in workers[11:45]:
        ack(server, worker, epoch)
    expect(page.locator("#lead")).to_contain_text("15 of 55 unaccounted for")
    assert page.evaluate("getSelection().toString()") == "w45"
    expect(page.locator("#search")).to_have_value("half a sear")
    expect(page.get_by_label("How do you know")).to_have_value("half a reas")
    press(page, "Vouch for the ticked workers")
    expect(page.locator("main li")).to_have_text([f"w00 in {scope}, row {ticked['id']}"])
    assert server.verdicts(scope)["w00"] == "claimed"
    press(page, "Vouch")
    expect(page.get_by_text("You vouched for 1 worker.")).to_be_visible()
    assert server.verdicts(scope)["w00"] == "attested"


def test_a_tick_does_not_carry_over_into_another_halt(shared_server, visit):
    server, scope = shared_server, shared_server.scope()
    worker = server.enrol(scope)
    server.publish(scope)
    page = visit(server, f"/scopes/{scope}")
    page.locator("#tick-all").check()
    expect(row(page, worker).get_by_role("checkbox")).to_be_checked()
    server.resume(scope)
    server.publish(scope)
    expect(row(page, worker).get_by_role("checkbox")).not_to_be_checked()


def test_going_back_moves_no_tick_to_another_worker(shared_server, visit):
    server, scope = shared_server, shared_server.scope()
    workers = [server.enrol(scope, f"w{number}") for number in range(4)]
    epoch = server.publish(scope)["stop_epoch"]
    page = visit(server, f"/scopes/{scope}")
    for worker in workers[1:3]:
        row(page, worker).get_by_role("checkbox").check()
    press(page, "w1")
    expect(page.locator("h1")).to_contain_text("w1")
    ack(server, workers[0], epoch)
    page.go_back()
    refreshed(page)
    assert page.locator("tr:has([name=worker]:checked) a").all_inner_texts() in ([], ["w1", "w2"])


def test_ticks_and_their_reason_outlast_a_search_on_a_phone_and_end_with_the_vouching(shared_server, visit):
    server, scope = shared_server, shared_server.scope()
    first, second, _ = (server.enrol(scope, name) for name in ("first", "second", "third"))
    server.publish(scope)
    page = visit(server, f"/scopes/{scope}", viewport=PHONE)
    row(page, first).get_by_role("checkbox").check()
    page.get_by_label("How do you know").fill("saw them end")
    page.locator("#search").fill("second")
    press(page, "Search")
    expect(page).to_have_url(re.compile("q=second"))
    expect(row(page, first).get_by_role("checkbox")).to_be_checked()
    page.locator("#tick-all").check()
    press(page, "Vouch for the ticked workers")
    press(page, "Vouch")
    expect(page.locator("#search")).to_have_value("second")
    assert server.verdicts(scope) == {"first": "attested", "second": "attested", "third": "waiting"}
    expect(row(page, second).get_by_role("checkbox")).not_to_be_checked()
    expect(page.get_by_text("You vouched for 2 workers.")).to_be_visible()
    server.resume(scope)
    expect(page.locator("[data-news]")).to_have_count(0)


def test_a_double_click_on_any_form_acts_once_and_shows_its_result(shared_server, visit):
    server, scope, posted = shared_server, shared_server.scope(), []

    def double_click(page):
        """The second click comes after the first one's request has left, and before its answer."""
        page.on("request", lambda request: request.method == "POST" and posted.append(request.url))
        page.locator("main form button").evaluate(
            "button => [0, 5].forEach(ms => setTimeout(() => button.click(), ms))"
        )

    page = visit(server, "/manage/people/add")
    page.get_by_label("Username").fill("twice")
    page.get_by_label("Auditor").check()
    page.locator("#id_scope").select_option(scope)
    double_click(page)
    invited = visit(server, page.locator("#secret").inner_text().removeprefix(server.url), user=None)
    for box in invited.get_by_label("New password").all():
        box.fill(PASSWORD)
    double_click(invited)
    expect(invited.locator("#overview")).to_contain_text(scope)
    assert len(posted) == 2


def test_a_double_click_publishes_once_and_an_open_resume_lifts_no_newer_record(shared_server, visit):
    server, scope = shared_server, shared_server.scope()
    page = visit(server, f"/scopes/{scope}")
    press(page, "Pause")
    # A browser may drop the first of two quick submissions, so this one is made to arrive.
    page.evaluate(
        """async () => {
            const button = document.querySelector("[name=ready]");
            await fetch(location.href, {method: "POST", body: new FormData(button.form, button)});
        }"""
    )
    page.locator("[name=ready]").first.dblclick()
    press(page, "Resume")
    page.get_by_label("Reason").fill("over")
    assert len(server.get("/epochs", scope=scope)["results"]) == 1
    server.publish(scope, "stop", reason="it got worse")
    refreshed(page)
    press(page, "Resume")
    expect(page.get_by_text("it got worse")).to_be_visible()
    assert server.reconciliation(scope)["state"] == "stop"
    assert ["409" in error for error in page.errors] == [True]
    page.errors.clear()


def test_pause_stop_and_resume_work_on_a_phone_without_scripts(shared_server, visit):
    server, scope = shared_server, shared_server.scope()
    page = visit(server, f"/scopes/{scope}", java_script_enabled=False, viewport=PHONE)
    for decision, state in (("Pause", "pause"), ("Stop", "stop"), ("Resume", "run")):
        press(page, decision)
        page.locator("#id_reason").fill("typed")
        page.get_by_text("Add a ticket").click()
        page.get_by_label("Ticket or incident").press("Enter")
        expect(page.get_by_text("Published epoch")).to_be_visible()
        found = server.reconciliation(scope)
        assert (found["state"], found["records"][-1]["reason"]) == (state, "typed")


def test_times_are_local_and_countdowns_follow_the_servers_clock(shared_server, visit):
    server, scope = shared_server, shared_server.scope()
    server.enrol(scope)
    record = server.publish(scope, ack_within_seconds=1800)
    page = visit(server, timezone_id="Asia/Kolkata", locale="en-GB")
    page.clock.set_system_time(0)
    page.goto(f"{server.url}/scopes/{scope}")
    expect(page.locator("#deadlines time").first).to_have_text(re.compile(r"in 2[89]:\d\d"))
    published = page.locator(".record [data-time=local]")
    expect(published).to_contain_text("GMT+5:30")
    expect(published).to_have_attribute("title", f"{record['effective_at'][:19].replace('T', ' ')} UTC")


def test_the_board_greys_out_when_the_server_hangs_or_dies_or_the_login_ends_and_recovers(server, visit):
    scope = server.scope()
    page = visit(server, f"/publish?scope={scope}&state=pause")
    banner = page.locator("#stale p:visible")

    server.signal(signal.SIGSTOP)
    expect(banner).to_contain_text("not answering")
    server.signal(signal.SIGCONT)
    expect(banner).to_have_count(0)

    overview = page.context.new_page()
    overview.goto(server.url)
    server.kill()
    expect(overview.locator("#overview")).to_have_css("filter", "grayscale(1)")
    server.start()
    expect(overview.locator("#overview")).to_have_css("filter", "none")

    press(overview, "Log out")
    expect(banner).to_contain_text("You are logged out")
    log_in(overview)
    expect(banner).to_have_count(0)
    press(page, "Runaway cost")
    expect(page.locator("#lead")).to_contain_text("Paused")
    page.close()
    assert not [error for error in page.errors if "Content Security Policy" in error]
    page.errors.clear()


def test_five_silent_seconds_are_enough_to_show_the_banner(shared_server, visit):
    page = visit(shared_server)
    page.clock.install()
    page.route("**/pulse", lambda route: None)
    page.goto(f"{shared_server.url}/account")
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 0.5)
    page.clock.run_for(4500)
    assert STALE in page.locator("#stale").inner_text()
    page.unroute_all(behavior="ignoreErrors")
    page.close()
    page.errors.clear()


@pytest.fixture(scope="module")
def addresses(shared_server):
    """Every kind of page, showing the longest names and texts that the server takes."""
    server, long, tomorrow = shared_server, "W" * 150, datetime.now(UTC) + timedelta(days=1)
    scope = server.scope(f"{server.scope()}/{long}")
    server.scope(f"{scope}/a/b/c/d/e/f")
    worker, token = server.enrol(scope, long), server.post("/tokens", kind="join", scope=scope, name=long)
    user = server.post("/users", username=long)["username"]
    grant = server.post("/grants", user=user, role="auditor", scope=scope)
    server.post("/channels", scope=scope, url=f"{server.url}/nowhere", name=long)
    server.post("/destinations", scope=scope, address=f"{long[:60]}.{long[:60]}:8443")
    server.post("/schedules", scope=scope, state="pause", reason=long, effective_at=tomorrow.isoformat())
    agent = server.post("/tokens", kind="agent", scope=scope, worker_id=long, routes=[long[:50]])
    server.post("/workers", server.post("/tokens", kind="gateway", scope=scope)["token"], worker_id=long)
    wire = server.post("/tripwires", scope=scope, measure="tokens", limit=10**12, per_seconds=61, then="notify")
    server.post("/tripwires", scope=scope, measure="repeats", limit=5, per_seconds=60)
    server.post("/usage", worker["token"], instance="a", counts={"tokens": [0, 2**53 - 1]})
    only = {"workers": [long], "labels": {long[:100]: long[:100]}, "tools": [long]}
    server.enrol(scope, long, labels=only["labels"])
    narrow = server.publish(scope, only=only)["stop_epoch"]
    server.call("PATCH", f"/scopes/{scope}", json={"owners_to_resume": 2})
    epoch = server.publish(scope, "stop", reason=long * 5, decision_ref=long)["stop_epoch"]
    ack(server, worker, epoch, last_completed_action=long, outcomes=[{"task": long, "outcome": long}])
    busy, *replicas = [server.enrol(scope, f"{long}-{number}") for number in range(6)]
    cut_short = dict.fromkeys(("task", "outcome", "action", "ref", "reason", "within"), long) | {"effects": [long]}
    ack(
        server,
        busy,
        epoch,
        believes_stopped=False,
        in_flight=[{"kind": long, "description": long}],
        outcomes=[cut_short],
    )
    for each in replicas:
        server.post(f"/workers/{each['id']}/ended", each["token"], reason=long)
    resume = server.publish(scope, "run", seen_epoch=narrow, only=only)["id"]
    yield [
        *(
            f"/publish/part/{scope}?as={narrow}",
            f"/publish?scope={scope}&state=pause&as={narrow}",
            f"/resumes/{resume}",
        ),
        *("/", f"/scopes/{scope}", f"/workers/{worker['id']}", f"/workers/{worker['id']}/retire", "/counter"),
        *(f"/publish?scope={scope}&state={state}" for state in ("run", "pause", "stop")),
        *("/publish/everything", f"/attest/{scope}?worker={worker['id']}:{epoch}", "/epochs", f"/epochs/{epoch}"),
        *(
            f"/manage/{what}{add}"
            for what in ("scopes", "people", "roles", "tokens", "destinations")
            for add in ("", "/add")
        ),
        *(f"/manage/scopes/settings/{scope}", f"/manage/people/{user}/remove", f"/manage/roles/{grant['id']}/revoke"),
        *(f"/manage/tokens/{token['id']}", "/manage/workers/add", "/account", "/account/password"),
        *("/agents", "/agents/add", f"/workers/{agent['worker']}", f"/manage/tokens/{agent['id']}"),
        *("/tripwires", f"/tripwires/add?scope={scope}", f"/tripwires/alerts?scope={scope}"),
        f"/tripwires/{wire['id']}/remove",
        *("/interruptions", f"/workers/{busy['id']}", f"/workers/{replicas[0]['id']}"),
        *("/channels", "/schedules", "/upstreams", "/history", "/manage/credentials", f"/readiness/{scope}"),
    ]
    server.call("DELETE", f"/users/{user}")


def test_no_page_logs_an_error_or_overflows_a_phone_or_a_laptop_in_any_font(shared_server, visit, addresses):
    page, too_wide = visit(shared_server, "/login", user=None, viewport=PHONE), []
    assert not overflows(page)
    page = visit(shared_server)
    for address in addresses:
        assert page.goto(shared_server.url + address).status == 200
        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        for font in ("own", "wide"):
            for size in (PHONE, {"width": 1024, "height": 700}):
                page.set_viewport_size(size)
                too_wide += [(address[:30], font, size["width"], box) for box in overflows(page)]
            widen_the_font(page)
    assert too_wide == []


def test_the_reference_needs_no_login_or_network_and_has_every_operation(shared_server, visit):
    page, asked = visit(shared_server, "/login", user=None), []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(f"{shared_server.url}/api/docs")
    paths = shared_server.get("/openapi.json")["paths"]
    expect(page.locator(".opblock")).to_have_count(sum(map(len, paths.values())))
    for operation, field in (("post_epochs", "seen_epoch"), ("get_reconciliation", "believes_stopped")):
        (block := page.locator(f".opblock[id$={operation}]")).locator(".opblock-summary-control").click()
        expect(block).to_contain_text(field)
        block.get_by_role("tab", name="Schema").first.click()
    assert all(url.startswith(shared_server.url) for url in asked)


def test_the_form_of_a_tripwire_tries_a_limit_as_it_is_typed(shared_server, visit):
    server, scope = shared_server, shared_server.scope()
    server.post("/usage", server.enrol(scope)["token"], instance="a", counts={"usd_micros": [0, 12_500_000]})
    page = visit(server, f"/tripwires/add?scope={scope}")
    expect(page.locator("#trial")).to_contain_text("was $12.50 in 1 hour")
    page.get_by_label("Limit", exact=True).fill("20")
    expect(page.locator("#trial")).to_contain_text("would not have tripped")
    press(page, "Add the tripwire")
    expect(page.locator("#wires")).to_contain_text("$12.50 now, 62% of the limit")
