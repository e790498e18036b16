"""The dashboard in headless Chromium, on a cluster of its own. $HASCHED_SCREENSHOTS names a folder for pictures."""

import os
import shutil
from pathlib import Path

import pytest

from tests.support.cluster import CONTROLLERS, Cluster, wait_until

pytestmark = pytest.mark.browser
MARKUP = "<script>window.ran = 1</script><img src=x onerror='window.ran = 1'>"


@pytest.fixture(scope="module")
def chromium():
    webdriver = pytest.importorskip("selenium.webdriver", reason="needs selenium, from the extra `browser`")
    if not (program := shutil.which("chromedriver")):
        pytest.skip("needs Chromium and its chromedriver")
    options = webdriver.ChromeOptions()
    flags = ["--headless", "--window-size=1360,1000", "--disable-dev-shm-usage", "--no-proxy-server"]
    # Nothing but the cluster may be looked up, by the page or by the browser itself.
    flags += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    for flag in flags + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(program)) as driver:
        yield driver


@pytest.fixture(scope="module")
def cluster(chromium, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("dashboard"), "--cpus", 4, "--gpus", 2) as running:
        yield running


class Page:
    def __init__(self, driver):
        self.driver = driver

    def go(self, fragment):
        self.driver.execute_script("location.hash = arguments[0]", fragment)

    def find(self, selector):
        script = (
            "return [...document.querySelectorAll(arguments[0])].find(e => e.matches('option') || e.checkVisibility())"
        )
        return wait_until(lambda: self.driver.execute_script(script, selector), selector)

    def texts(self, selector):
        return self.driver.execute_script(
            "return [...document.querySelectorAll(arguments[0])].map(e => e.innerText)", selector
        )

    def shows(self, text, selector="body"):
        try:
            wait_until(lambda: any(text in each for each in self.texts(selector)), f"{text!r} in {selector}", pause=0.1)
        except AssertionError as error:
            visibility = self.driver.execute_script("return document.visibilityState")
            error.add_note(f"the page is {visibility} and says {self.texts('body')}; {self.driver.get_log('browser')}")
            raise

    def lists(self, ids):
        wanted = list(map(str, ids))
        wait_until(lambda: self.texts("tbody td:first-child") == wanted, f"the rows {wanted}", pause=0.1)

    def picture(self, name):
        if folder := os.environ.get("HASCHED_SCREENSHOTS"):
            self.driver.save_screenshot(Path(folder) / f"{name}.png")


@pytest.fixture
def page(chromium, cluster):
    chromium.get(cluster.run("dashboard").stdout.strip())
    page = Page(chromium)
    page.shows("leads", "#pulse")
    yield page
    # Failed requests are part of some tests. An exception or a breach of the security policy never is.
    problems = [
        line for line in chromium.get_log("browser") if line["source"] != "network" and line["level"] != "DEBUG"
    ]
    chromium.get("about:blank")
    cluster.up()
    cluster.cancel_all()
    assert problems == []


def submit(cluster, *command, count=1, **spec):
    return cluster.api("POST", "/v1/jobs", {"jobs": [{"command": command, **spec}] * count})["ids"]


def test_the_link_signs_in_and_the_overview_follows_the_cluster(cluster, page):
    assert "token" not in page.driver.current_url
    assert sorted(page.texts(".badge.leader, .badge.follower")) == ["follower", "follower", "leader"]
    submit(cluster, "sleep", "60", cpus=3, gpus=1)
    page.shows("3 / 4", ".tile")
    page.shows("1 / 2", ".tile")

    backgrounds = set()
    for _ in range(2):
        page.find("#theme").click()
        backgrounds.add(page.find("body").value_of_css_property("background-color"))
    assert len(backgrounds) == 2
    page.go("#/workers")
    page.shows("3 / 4", ".gauge")
    page.go("#/usage")
    page.shows(cluster.api("GET", "/v1/whoami")["user"], ".bars")
    page.picture("usage")


def test_markup_stays_text_and_output_is_live_until_the_job_is_cancelled(cluster, page, tmp_path):
    gate = tmp_path / "gate"
    script = 'echo "$1"; until [ -e "$2" ]; do sleep 0.1; done; echo later; echo oops >&2; sleep 60'
    (job,) = submit(cluster, "sh", "-c", script, "sh", MARKUP, str(gate), name=MARKUP, comment=MARKUP)
    page.go("#/jobs")
    page.shows(MARKUP, "td")
    page.find(f"a[href='#/jobs/{job}']").click()
    page.shows(MARKUP, "h1")
    page.shows(MARKUP, "#output")
    gate.touch()
    page.shows(f"{MARKUP}\nlater", "#output")
    page.picture("job")
    page.find("option[value=stderr]").click()
    page.shows("oops", "#output")

    page.find("#cancel").click()
    page.driver.switch_to.alert.accept()
    page.shows("ended as cancelled", ".events")
    assert page.driver.execute_script("return window.ran") is None
    assert page.texts("main script, main img") == []


def test_a_waiting_job_says_why_and_a_viewer_cannot_cancel_it(cluster, page):
    (job,) = submit(cluster, "true", cpus=64)
    page.driver.get(cluster.json("dashboard", "--read-only")["url"])
    page.shows("(viewer)", "#who")
    page.go(f"#/jobs/{job}")
    page.shows(cluster.api("GET", f"/v1/jobs/{job}/why")["reason"]["text"], ".notice")
    assert not page.driver.find_element("id", "cancel").is_displayed()
    page.picture("waiting")
    page.go("#/jobs/999999999")
    page.shows("there is no job 999999999", "#banner")


def test_a_page_that_is_left_drops_its_stream(page):
    """Otherwise the pages that are kept for the back button use up the browser's connections to the controller."""
    script = """
        const { request } = await import(new URL("static/client.js", location));
        const reader = (await request("events", { signal: null })).body.getReader();
        await reader.read();
        dispatchEvent(new Event("pagehide"));
        return reader.read().then(() => "still open", (error) => error.name);
    """
    assert page.driver.execute_script(f"return (async () => {{ {script} }})()") == "AbortError"


def test_a_revoked_token_leads_to_the_sign_in_form(cluster, page):
    cluster.api("DELETE", f"/v1/tokens/{cluster.api('GET', '/v1/tokens')['tokens'][-1]['id']}")
    page.shows("revoked", ".sign-in")
    page.picture("sign-in")
    page.find("input").send_keys(f" {cluster.token}\n")
    page.shows("leads", "#pulse")


def test_it_says_when_there_is_no_quorum_and_when_its_controller_is_gone(cluster, page):
    own = next(name for name, url in zip(CONTROLLERS, cluster.endpoints, strict=True) if url in page.driver.current_url)
    for name in set(CONTROLLERS) - {own}:
        cluster.kill(name)
    page.shows("No quorum", "#banner")
    page.find("main.stale")
    page.picture("no-quorum")
    cluster.up()
    page.shows("leads", "#pulse")
    assert page.texts("#banner") == [""]

    cluster.kill(own)
    page.find("#banner a").click()
    page.shows(f"the controller {own} cannot be reached", ".notice")


def test_a_hundred_thousand_jobs_are_paged_and_searched(cluster, page):
    (needle,) = submit(cluster, "true", name="Needle", hold=True)
    for _ in range(100):
        last = submit(cluster, "true", count=1000, hold=True)[-1]
    page.shows("100,001", ".tile")
    page.go("#/jobs")
    page.lists(range(last, last - 50, -1))
    page.picture("jobs")
    page.find("#older").click()
    page.lists(range(last - 50, last - 100, -1))
    page.find("input").send_keys("needl")
    page.lists([needle])
