"""Mail, against a real SMTP server on loopback."""

import asyncio
import email.policy
import os
import ssl
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from hasched.controller.mail import outbox
from hasched.controller.mail.outbox import Outbox, ServerTrouble
from hasched.controller.mail.output import Outputs, last_lines
from hasched.controller.mail.smtp import Smtp
from hasched.controller.mail.wording import message_of
from hasched.model.commands import LockUser
from hasched.model.config import Mail
from hasched.model.launch import Output
from hasched.model.letters import Letter
from hasched.node import pki
from hasched.node.ca import Authority
from tests.compat import installed
from tests.controller.test_notify import until
from tests.state.harness import Machine
from tests.support.cluster import free_port_run, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:.*(login_data|Requiring AUTH)")


class Inbox:
    def __init__(self):
        self.port, self.mails = free_port_run(1), []
        self.answers = {}
        """By address, in place of taking it."""

    async def handle_RCPT(self, server, session, envelope, address, options):
        if self.answers.get(address) == "silence":
            await asyncio.sleep(600)
        envelope.rcpt_tos.append(address)
        return self.answers.get(address, "250 OK")

    async def handle_DATA(self, server, session, envelope):
        self.mails.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
        return "250 OK"

    def to(self):
        return [mail["To"] for mail in self.mails]

    @contextmanager
    def open(self, **options):
        server = Controller(self, "127.0.0.1", self.port, server_hostname="localhost", **options)
        server.start()
        try:
            yield self
        finally:
            server.stop()


def secured(folder, security):
    """The options of a server that wants TLS and a login."""
    Authority.create().equip(folder, pki.Identity("controller", "smtp"))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / pki.CERT_FILE, folder / pki.KEY_FILE)

    def check(server, session, envelope, mechanism, login):
        return AuthResult(success=(login.login, login.password) == (b"lab", b"hunter2"), handled=False)

    options = {"authenticator": check, "auth_required": True}
    if security == "tls":
        return options | {"ssl_context": context, "auth_require_tls": False}
    return options | {"tls_context": context, "require_starttls": True}


@pytest.mark.parametrize("security", ["auto", "starttls", "tls"])
async def test_tls_and_a_login(tmp_path, security):
    (tmp_path / "password").write_bytes("hunter2\r\n".encode("utf-16"))
    (stranger := tmp_path / "stranger").mkdir()
    Authority.create().equip(stranger, pki.Identity("controller", "smtp"))
    with Inbox().open(**secured(tmp_path, security)) as inbox:

        async def send(**changes):
            login = {"user": "lab", "password": "hunter2", "ca": str(tmp_path / pki.CA_FILE)} | changes
            await Smtp(Mail("127.0.0.1", inbox.port, security, **login)).send("a@b.org", "c@d.org", b"To: c@d.org\n\n")

        await send()
        await send(password="", password_file=str(tmp_path / "password"))
        for changes, words in (
            ({"password": "wrong"}, "does not take the login"),
            ({"ca": str(stranger / pki.CA_FILE)}, "not trusted"),
            ({"password_file": "/absent"}, "cannot be read"),
            ({"user": ""}, "does not take mail"),
        ):
            with pytest.raises(ServerTrouble, match=words):
                await send(**changes)
        assert len(inbox.mails) == 2


async def test_a_password_never_goes_to_a_server_without_tls():
    logins = []
    options = {"auth_require_tls": False, "authenticator": lambda *login: logins.append(login)}
    with Inbox().open(**options) as inbox, pytest.raises(ServerTrouble, match="'starttls'"):
        await Smtp(Mail("127.0.0.1", inbox.port, user="lab", password="hunter2")).send("a@b.org", "c@d.org", b"")
    assert not logins


@pytest.mark.parametrize("name", ["a\r\nBcc: x@y.org", "=?utf-8?q?a=0ABcc:_x@y.org?=", "größe\u2028" * 40, "\0" * 256])
def test_a_jobs_name_stays_text(name):
    def headers(name):
        data = message_of(Letter(1, 1e9, "ann", "a@b.org", "END", "7", "done", name), "lab", "h@b.org", [])
        assert data.isascii() and max(map(len, data.splitlines())) < 998
        return email.message_from_bytes(data, policy=email.policy.default)

    mail = headers(name)
    assert mail.keys() == headers("plain").keys()
    assert mail["Subject"] == f"[lab] Job 7 ({repr(name)[1:-1][:100]}) is done"


def test_output_is_shown_as_a_terminal_would_leave_it():
    assert last_lines(b"old\n1%\r99%\r\n\x1b[31mbad\x1b[0m \xff\x07\n", 2) == "    99%\n    bad \ufffd\\x07"


class Leader(Machine):
    def __init__(self, inbox, **settings):
        super().__init__(mail={"server": "127.0.0.1", "port": inbox.port} | settings)
        self.problem, self.tasks = "", []

    def wall(self):
        return self.time

    async def barrier(self):
        pass

    async def commit(self, command):
        return self.ok(command)

    async def find(self, id_):
        return self[id_]

    async def ask(self, host, request):
        return Output(b"private" * (request.stream == "stdout"))

    def lead(self):
        self.resign()
        settings, tails = self.state.config.mail, Outputs(self, self.find, self.ask).tails
        box = Outbox(self, settings, Smtp(settings).send, tails, lambda problem: setattr(self, "problem", problem))
        self.listeners, self.tasks = [box.applied], [asyncio.create_task(box.run())]

    def resign(self):
        for task in self.tasks:
            task.cancel()

    def mail(self, user, to, code=0):
        self.run(self.submit(user, mail_user=to), code)


@pytest.fixture
async def leader(monkeypatch):
    monkeypatch.setattr(outbox, "FIRST_RETRY_SECONDS", 0.01)
    made = []
    yield lambda *arguments, **settings: made.append(Leader(*arguments, **settings)) or made[0]
    made[0].resign()


async def test_no_users_mail_holds_up_anothers(leader):
    with Inbox().open() as inbox:
        inbox.answers = {"tarpit": "silence", "grey": "451 later", "typo": "550 no such user"}
        m = leader(inbox, max_per_hour=5)
        m.lead()
        for _ in range(2 * outbox.CONNECTIONS):
            m.mail("staller", "tarpit")
            m.mail("flooder", "victim")
        m.mail("ann", "grey typo ann")
        await until(lambda: "ann" in inbox.to())
        del inbox.answers["grey"]
        await until(lambda: "ann" not in m.state.letters_of and len(m.state.letters_of["flooder"]) == 3)
        m.mail("bob", "bob")
        await until(lambda: "bob" not in m.state.letters_of)
        assert (sorted(inbox.to()), m.problem) == (["ann", "bob", "grey", *["victim"] * 5], "")


async def test_letters_outlast_a_server_that_is_down_and_leaders_that_change(leader):
    m = leader(inbox := Inbox())
    for user in range(10):
        m.mail(f"user{user}", "a b c")
    m.lead()
    await until(lambda: "cannot be reached" in m.problem)
    with inbox.open():
        await until(lambda: len(inbox.mails) > 5)
        m.lead()
        await until(lambda: not m.state.letters)
    assert len({mail["Message-ID"] for mail in inbox.mails}) == 30 <= len(inbox.mails) <= 30 + outbox.CONNECTIONS
    assert m.problem == ""


async def test_a_locked_user_gets_no_output_and_an_old_letter_is_dropped(leader):
    with Inbox().open() as inbox:
        m = leader(inbox)
        m.mail("ann", "late")
        m.time += outbox.GIVE_UP_SECONDS + 1
        m.mail("ann", "ann", 1)
        m.mail("bob", "bob", 1)
        m.ok(LockUser("bob", True))
        m.lead()
        await until(lambda: not m.state.letters)
    assert {mail["To"]: "private" in mail.get_content() for mail in inbox.mails} == {"ann": True, "bob": False}


def test_sbatch_bsub_and_native_jobs_get_their_mail(cluster, tmp_path):
    env = installed.environment(cluster, installed.install(tmp_path / "bin"))
    script = """
        sbatch -J array -a 1-3 --mail-type=FAIL --wrap 'echo boom $SLURM_ARRAY_TASK_ID; [ $SLURM_ARRAY_TASK_ID != 2 ]'
        sbatch -J quiet --mail-type=FAIL --wrap true
        bsub -J lsf -B -N -u cy@else.example true
        hasched submit --name slow -t 2s --mail-user di --mail-type TIME_LIMIT_50,FAIL -- sh -c 'echo sos >&2; sleep 60'
    """
    with Inbox().open(**secured(tmp_path, "starttls")) as inbox:
        cluster.apply_config(
            f"[mail]\nserver = 'localhost'\nport = {inbox.port}\ndomain = 'lab.example'\n"
            f"user = 'lab'\npassword = 'hunter2'\nca = '{tmp_path / pki.CA_FILE}'"
        )
        done = subprocess.run(["bash", "-ec", script], env=env, cwd=tmp_path, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        typo = subprocess.run(["sbatch", "--mail-type=FALI", "--wrap", "true"], env=env, capture_output=True, text=True)
        assert typo.returncode and "did you mean 'FAIL'" in typo.stderr
        wait_until(lambda: len(inbox.mails) >= 5 and b"hasched_mails_waiting 0" in cluster.http("GET", "/metrics")[1])
    mails = {mail["Subject"].partition("(")[2]: mail for mail in inbox.mails}
    assert len(inbox.mails) == 5
    assert {subject: mail["To"] for subject, mail in mails.items()} == {
        "array) has failed": f"{cluster.api('GET', '/v1/whoami')['user']}@lab.example",
        "lsf) has started": "cy@else.example",
        "lsf) is done": "cy@else.example",
        "slow) has used 50% of its time limit": "di@lab.example",
        "slow) has reached its time limit": "di@lab.example",
    }
    assert "    boom 2" in mails["array) has failed"].get_content()
    assert "    sos" in mails["slow) has reached its time limit"].get_content()
    token = cluster.api("POST", "/v1/tokens", {"user": "eve"})
    for path in ("/v1/config", "/v1/config/history", "/v1/status"):
        assert "hunter2" not in str(cluster.http("GET", path, token=token["secret"])[1])
    cluster.api("DELETE", f"/v1/tokens/{token['id']}")


@pytest.mark.parametrize(
    ("asked", "mailed"),
    [("FAIL", ["failed"]), ("begin,end", ["ended", "failed"]), ("ALL", ["ended", "failed"]), ("BEGIN", []), ("", [])],
)
def test_the_sample_receiver_mails_what_was_asked_for(tmp_path, asked, mailed):
    (tmp_path / "mail").write_text("#!/bin/sh\necho ${HASCHED_EVENT#job_}\n")
    (tmp_path / "mail").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HASCHED_EVENT_MAIL_TYPE": asked, "HASCHED_EVENT_USER": "ann"}
    script = Path(__file__).parents[2] / "examples/mail-user.sh"
    events = ("job_ended", "job_failed", "host_drained")
    said = [subprocess.check_output(script, env=env | {"HASCHED_EVENT": event}, text=True) for event in events]
    assert "".join(said).split() == mailed
