"""The dashboard in headless Chromium, on a cluster of its own. $HASCHED_SCREENSHOTS names a folder for pictures."""

import os
import re
import shutil
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.deploy.test_hosts import hosts_in
from tests.support.cluster import CONTROLLERS, Cluster, free_port_run, wait_until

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
    options.accept_insecure_certs = True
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

    def controller(self, cluster):
        return next(name for name in CONTROLLERS if self.driver.current_url.startswith(f"{cluster.urls[name]}/"))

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


def test_a_user_lands_on_their_own_jobs_where_a_sweep_is_one_row(cluster, page):
    (others,) = submit(cluster, "true", hold=True)
    token = cluster.api("POST", "/v1/tokens", {"user": "ada", "role": "user"})["secret"]
    env = {"HASCHED_TOKEN": token}
    script = '[ "$HASCHED_ENTRY" = fine ] || [ "$HASCHED_ATTEMPT" = 2 ]'
    array = cluster.submit("--each-line", "-", "--", "sh", "-c", script, input=f"fine\n{MARKUP}\nfine\n", env=env)
    line = "echo 'a  b' | wc"
    job = cluster.run("compat", "run", "sbatch", "--parsable", "--hold", "--wrap", line, env=env).stdout.strip()
    page.driver.get(cluster.json("dashboard", env=env)["url"])
    page.lists([job, f"{array}_[1-3]"])
    assert page.texts("nav a[aria-current]") == ["My jobs"]
    page.shows("2 done, 1 failed", "td .gauge")
    assert [page.find(f".parts .{state}").get_attribute("style") for state in ("done", "failed")] == [
        "width: 66.7%;",
        "width: 33.3%;",
    ]
    page.shows("echo 'a b' | wc", "td")
    page.picture("mine")
    page.go(f"#/jobs/{job}")
    page.shows(line, "dd code")
    page.go(f"#/jobs/{others}")
    page.shows("held", "h1 + .badge")
    assert not page.driver.find_element("id", "release").is_displayed()

    page.go(f"#/jobs/{array}")
    page.shows(f"{array}_2 {MARKUP}", "td")
    page.picture("sweep")
    page.find("#requeue-failed").click()
    page.driver.switch_to.alert.accept()
    page.shows("3 done", ".gauge")
    assert [cluster.job(f"{array}_{index}")["attempt"] for index in (1, 2, 3)] == [1, 2, 1]
    assert page.driver.execute_script("return window.ran") is None


def test_a_job_is_held_released_and_requeued(cluster, page):
    (blocker,) = submit(cluster, "sleep", "600", cpus=4)
    cluster.wait_for(blocker, "running")
    (job,) = submit(cluster, "true")
    page.go(f"#/jobs/{job}")
    page.find("#hold").click()
    cluster.wait_for(job, "held")
    cluster.run("cancel", blocker)
    page.find("#release").click()
    page.shows("done", "h1 + .badge")
    assert page.texts("main button:not([hidden])") == ["Requeue"]
    page.find("#requeue").click()
    page.driver.switch_to.alert.accept()
    wait_until(lambda: cluster.job(job)["attempt"] == 2, "a second attempt")


def test_a_job_shows_its_steps_and_its_use_against_its_request(cluster, page):
    work = "import time; data = b'x' * (150 << 20); time.sleep(600)"
    script = f'srun="hasched compat run srun"; $srun -J first false; $srun -J second python -c "{work}"'
    job = cluster.submit("-c", 2, "--mem", "400M", "--", "sh", "-c", script)
    page.go(f"#/jobs/{job}")
    page.shows(f"{job}.0\tfirst\tfailed\t1", "tr")
    page.shows(f"{job}.1\tsecond\trunning", "tr")
    page.shows("asked for: 400M", "#use")
    page.shows("asked for: 2", "#use")

    def part_of_the_request():
        """By the heights of the two lines at their right end, above the axis."""
        script = """
            const chart = document.querySelector("[aria-label='Memory over time']");
            const axis = chart.querySelector(".grid").getAttribute("y1");
            const [used, asked] = [...chart.querySelectorAll(".line")].map(e => e.getAttribute("d").split(",").pop());
            return (axis - used) / (axis - asked);
        """
        return page.driver.execute_script(script)

    wait_until(lambda: 150 / 400 < part_of_the_request() < 300 / 400, "the memory to show", pause=0.2)
    wait_until(lambda: re.fullmatch(r"[1-9][\d.]*s", page.texts("tbody tr:last-child td")[7]), "the step's run time")
    page.picture("use")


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
    own = page.controller(cluster)
    for name in set(CONTROLLERS) - {own}:
        cluster.kill(name)
    page.shows("No quorum", "#banner")
    page.find("main.stale")
    page.picture("no-quorum")
    cluster.up()
    page.shows("leads", "#pulse")
    assert page.texts("#banner") == [""]

    cluster.kill(own)
    page.shows("does not answer", "#banner")
    assert page.texts("#banner a") == [] and page.texts("#banner code") == ["hasched dashboard"]
    page.driver.get(cluster.run("dashboard").stdout.strip())
    page.shows(f"the controller {own} cannot be reached", ".notice")


def test_over_tls_a_link_leads_to_another_controller(page, tmp_path):
    port = free_port_run(9)
    with hosts_in(tmp_path) as hosts:
        hosts.init(*(f"{name}=127.0.0.1:{port + 3 * at}" for at, name in enumerate(CONTROLLERS)))
        for name in CONTROLLERS:
            hosts.start_controller(name)
        wait_until(lambda: hosts.roles() == ["follower", "follower", "leader"], "every member")
        page.driver.get(link := hosts.run("dashboard").stdout.strip())
        page.shows("leads", "#pulse")
        own = next(each["name"] for each in hosts.status()["controllers"] if link.startswith(f"{each['url']}/"))
        hosts.stop(own)
        page.find("#banner a").click()
        page.shows(f"the controller {own} cannot be reached", ".notice")


@contextmanager
def squatter_on(port):
    """Gives the list of the requests that it gets."""
    seen = []

    class Squatter(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self)
            self.send_response(200 if "/v1/proof" in self.path else 503)
            self.end_headers()
            self.wfile.write(b'{"proof": "made up"}')

    def squat():
        # The port outlasts the process's main thread.
        with suppress(OSError):
            return ThreadingHTTPServer(("127.0.0.1", port), Squatter)

    with wait_until(squat, "the port to be free") as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield seen
        finally:
            server.shutdown()


# A request that has had its proof waits here, as it does in a browser that is short of time.
HOLD_PROVEN_REQUESTS = """
    const send = fetch;
    const released = new Promise((resolve) => (window.release = resolve));
    window.fetch = async (url, options) => {
        if (options.headers) await (window.held = released);
        return send(url, options);
    };
"""


def test_whoever_takes_the_port_of_its_controller_gets_no_token(cluster, page):
    script = page.driver.execute_script
    own = page.controller(cluster)
    script(HOLD_PROVEN_REQUESTS)
    page.go("#/workers")
    wait_until(lambda: script("return 'held' in window"), "a request that has had its proof")
    cluster.kill(own)
    with squatter_on(urlsplit(cluster.urls[own]).port) as seen:
        script("release()")
        caught = wait_until(lambda: next(filter(None, (each.headers["Authorization"] for each in seen)), None))
        wait_until(lambda: sum("/v1/proof" in each.path for each in seen) >= 4, "the page to ask for proofs")
        wait_until(lambda: script("return sessionStorage.length") == 0, "the token to leave the tab's storage")
    assert not any("hs_" in f"{each.path} {each.headers}" for each in seen)

    cluster.up()
    wait_until(lambda: script("return sessionStorage.length") == 1, "the token to be stored again")
    page.shows("leads", "#pulse")
    for name in CONTROLLERS:
        status, answer, _ = cluster.http("GET", "/v1/whoami", to=name, headers={"Authorization": caught})
        assert status == 503 and "not sealed for this" in answer["error"]["message"]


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
