"""The dashboard in Chromium. With RAMET_TEST_SCREENSHOTS, each page is also saved in that directory."""

import asyncio
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from e2b import Sandbox, Template
from playwright.sync_api import expect, sync_playwright

from controlplane.creation import child_of
from controlplane.db import sandboxes, transitions
from controlplane.db.database import SqliteDatabase
from controlplane.states import State
from ramet.client import Ramet
from tests.e2e.helpers import out

CHROMIUM = shutil.which("chromium")
MARKUP = '<img src=x onerror="window.ran=1"><script>window.ran=1</script>'
TABS = ("Overview", "Sandboxes", "Fork trees", "Runs", "Builds")

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="it needs Debian's chromium")
expect.set_options(timeout=60_000)


class Visit:
    def __init__(self, page):
        self.page, self.requests, self.errors = page, [], []
        page.on("request", lambda request: self.requests.append(request.url))
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("console", lambda line: "Content Security" in line.text and self.errors.append(line.text))

    def open(self, tab):
        self.page.get_by_role("navigation").get_by_role("link", name=tab).click()
        self.shows(tab.split()[-1].lower())

    def shows(self, name):
        expect(self.page.locator(f"[data-page={name}]")).to_be_visible()
        expect(self.page.get_by_role("alert")).to_be_hidden()

    def save(self, name):
        if directory := os.environ.get("RAMET_TEST_SCREENSHOTS"):
            self.page.screenshot(path=f"{directory}/{name}.png", full_page=True)


@pytest.fixture
def visit():
    """The browser can resolve no name, so it reaches nothing but the address that a test gives it."""
    with sync_playwright() as playwright:
        rules = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=rules)
        yield (made := Visit(browser.new_page(viewport={"width": 1280, "height": 640})))
        browser.close()
    assert made.errors == []
    assert len({url.split("/")[2] for url in made.requests}) == 1


def check_signing_in(ramet, visit):
    page = visit.page
    page.goto(ramet.url)
    page.get_by_label("API key").fill("e2b_wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("not valid here")
    page.get_by_label("API key").fill(ramet.variables["E2B_API_KEY"])
    page.keyboard.press("Enter")
    expect(page.get_by_label("Admin key")).to_be_visible()
    for tab in TABS[::-1]:
        visit.open(tab)
        expect(page.locator(".empty").first).to_be_visible()
        visit.save(f"empty-{tab.split()[-1].lower()}")
    page.get_by_role("button", name="Sign out").click()
    page.reload()
    expect(page.get_by_label("API key")).to_be_visible()

    page.goto(ramet.cli("dashboard", "--admin").stdout.strip())
    expect(page.get_by_role("cell", name="local")).to_be_visible()
    assert page.url == f"{ramet.url}/dashboard/#/"


def test_it_shows_an_empty_ramet_and_then_real_work_with_no_markup_from_a_sandbox(own_ramet, visit):
    ramet, page = own_ramet(uplink="none"), visit.page
    check_signing_in(ramet, visit)

    client = Ramet()
    run = client.run("exp-1", max_sandboxes=16)
    parent = run.create()

    def rollout(child, index):
        out(child, f"echo {index}")
        client.mark(child, reward=index / 2, labels={"index": str(index)})

    outcomes = client.rollouts(parent, rollout, 3)
    parent.files.write("page", f"{MARKUP}\x1b[2J")
    out(parent, f"cat page # {MARKUP}")
    client.mark(parent, labels={"note": MARKUP})
    parent.pause(), parent.connect(), run.checkpoint("step-1")
    with pytest.raises(Exception, match="exit"):
        Template.build(Template().from_template("base").run_cmd("echo '<b>bold</b>'; exit 1"), "broken")

    visit.open("Sandboxes")
    page.get_by_role("link", name=parent.sandbox_id).click()
    page.locator("summary").click()
    expect(page.locator("pre")).to_have_text(f"{MARKUP}\\u{{1b}}[2J")
    expect(page.locator("tbody")).to_contain_text("snapshot taken")
    assert (page.locator("main img, main script").count(), page.evaluate("window.ran")) == (0, None)
    visit.save("timeline")

    page.get_by_role("link", name="its tree").click()
    expect(page.locator(".node", has_text="group of 3").locator(".reward")).to_have_text("mean 0.5")
    expect(page.locator(".node", has_text=outcomes[2].sandbox_id).locator(".reward")).to_have_text("1")
    visit.save("trees")
    page.get_by_label(f"Children of {parent.sandbox_id}").click()
    expect(page.locator(".node")).to_have_count(1)

    visit.open("Runs")
    page.get_by_role("link", name="exp-1").click()
    expect(page.get_by_role("cell", name="step-1")).to_be_visible()
    visit.save("run")
    visit.open("Builds")
    visit.save("builds")
    page.get_by_role("link", name="broken").click()
    expect(page.locator("pre")).to_contain_text("<b>bold</b>")
    visit.open("Overview")
    expect(page.get_by_role("img", name="Fork:").locator("circle")).to_have_count(3)
    visit.save("overview")

    Sandbox.create()  # It appears with no click.
    expect(page.get_by_role("img", name="Create:").locator("circle")).to_have_count(2)
    run.kill()


def add_children(db, parent_id, count):
    parent = sandboxes.get(db, parent_id)
    rows = [replace(child_of(parent, parent.snapshot_id, None), state=State.PAUSED) for _ in range(count)]
    sandboxes.add(db, rows)
    for row in rows:
        transitions.begin(db, row)


def test_ten_thousand_sandboxes_cost_a_page_no_more_than_a_few(own_ramet, visit):
    """They are paused forks of one real sandbox, written straight into the database."""
    ramet, page = own_ramet(uplink="none"), visit.page
    (parent := Sandbox.create(metadata={"ramet.run": "big"})).pause()
    ramet.stop()

    async def fill():
        database = SqliteDatabase(next(ramet.home.glob("*.db")))
        await database.run(add_children, parent.sandbox_id, 10_000)
        await database.close()

    with ThreadPoolExecutor(1) as thread:  # Playwright has an event loop on this one.
        thread.submit(asyncio.run, fill()).result()
    page.goto(ramet.start().cli("dashboard").stdout.strip())
    for name, place, text in (
        ("overview", "overview", "10,001"),
        ("sandboxes", "sandboxes?state=paused", "Next page"),
        ("trees", "trees", "More of its 10,000"),
        ("run", "run/big", "10,001"),
    ):
        before = len(visit.requests)
        page.goto(f"{ramet.url}/dashboard/#/{place}")
        visit.shows(name)
        expect(page.locator("main")).to_contain_text(text)
        assert (len(visit.requests) - before < 20, page.locator("main *").count() < 3000) == (True, True)
        visit.save(f"many-{name}")
    first = page.locator("a.id").first.inner_text()
    page.get_by_role("link", name="Next page").click()
    expect(page.locator("a.id").first).not_to_have_text(first)
