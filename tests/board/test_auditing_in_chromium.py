from playwright.sync_api import expect

from fleetcontrol.reports.verify_chain import verify_export
from tests.browser import PHONE, overflows, press
from tests.installation import PASSWORD


def download(page, link, path):
    with page.expect_download() as started:
        press(page, link)
    started.value.save_as(path)
    return path


def test_an_auditor_finds_a_stop_reads_its_report_keeps_it_and_verifies_it(shared_server, visit, tmp_path):
    server, scope = shared_server, shared_server.scope()
    assert server.command("user", "add", "reviewer", "--password-stdin", stdin=PASSWORD).returncode == 0
    server.post("/grants", user="reviewer", role="auditor", scope="*")
    obeys, _ = server.enrol(scope, "obeys"), server.enrol(scope, "silent")
    record = server.publish(scope, "stop", reason="runaway spending")
    epoch = record["stop_epoch"]
    server.post("/acks", obeys["token"], worker_id="obeys", enforced_epoch=epoch, believes_stopped=True)
    server.resume(scope)

    page = visit(server, user="reviewer", timezone_id="Europe/Berlin")
    page.get_by_role("link", name="History", exact=True).click()
    with download(page, "Export as JSON Lines", tmp_path / "all.jsonl").open() as lines:
        assert verify_export(lines).intact
    page.get_by_label("Scope").select_option(scope)
    page.get_by_label("Text").fill("Runaway")
    assert len(download(page, "Export as CSV", tmp_path / "found.csv").read_bytes().splitlines()) == 2
    expect(page.get_by_label("Time zone")).to_have_value("Europe/Berlin")
    page.get_by_role("button", name="Filter").click()
    expect(page.locator("#entries tbody tr")).to_have_count(1)
    shared = page.url

    page.get_by_role("link", name="What was in force?").click()
    page.get_by_label("Scope").select_option(scope)
    page.get_by_label("Time", exact=True).fill(record["effective_at"])
    page.get_by_role("button", name="Show").click()
    expect(page.locator("#answer")).to_contain_text(f"was Stopped under epoch {epoch}")
    answer = page.url

    page.get_by_role("link", name=f"Epoch {epoch}", exact=True).click()
    expect(page.locator("#outcome")).to_contain_text("1 of 2 was unaccounted for")
    expect(page.get_by_role("img", name="Workers accounted for")).to_be_visible()
    report, kept = page.url, download(page, "Download", tmp_path / "report.html")
    page.locator("#checkpoint").get_by_role("link", name="Verify").click()
    expect(page.locator("#result")).to_contain_text("The checkpoint vouches for everything")

    page.set_viewport_size(PHONE)
    for address in (page.url, shared, answer, report):
        page.goto(address)
        assert not overflows(page), address
    page.emulate_media(media="print")
    expect(page.locator(".side-bar")).to_be_hidden()
    expect(page.locator("#workers thead")).to_be_visible()

    page.goto("about:blank")
    page.context.set_offline(True)
    page.goto(kept.as_uri())
    expect(page.locator("#workers tbody tr")).to_contain_text(["No acknowledgement", "Said it stopped"])
    expect(page.locator(".plot-frame")).to_have_css("height", "234px")
