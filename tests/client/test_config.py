import pytest

from hasched.client import config
from hasched.client.errors import ConfigError
from hasched.client.submission import surroundings

CLEAN = 'endpoints = [\n    "http://127.0.0.1:1",\n    "https://[::1]:2",\n]\ntoken = "abc"\n'


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for variable in ("HASCHED_CONFIG", "HASCHED_TOKEN", "HASCHED_SOCKET", "XDG_CONFIG_HOME", "XDG_STATE_HOME"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(config, "SITE_FILE", str(tmp_path / "site.toml"))
    monkeypatch.setattr(config, "DEFAULT_SOCKET", str(tmp_path / "socket"))


def write(path, text=CLEAN, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


def test_the_order_of_the_files(tmp_path, monkeypatch):
    with pytest.raises(ConfigError, match="hasched up"):
        config.load_config()
    for name in (".local/state/hasched/local/client.toml", "site.toml", ".config/hasched/client.toml"):
        write(tmp_path / name)
        assert config.load_config().source == str(tmp_path / name)
    monkeypatch.setenv("HASCHED_CONFIG", str(tmp_path / "named.toml"))
    with pytest.raises(ConfigError, match=r"cannot read .*named\.toml"):
        config.load_config()


def test_without_a_token_the_hosts_socket_is_used(tmp_path, monkeypatch):
    write(tmp_path / "site.toml", 'endpoints = ["https://ctl:1"]\nca = "ca.pem"')
    assert config.load_config().ca == str(tmp_path / "ca.pem")
    (tmp_path / "socket").touch()
    assert config.load_config().endpoints[0].path == str(tmp_path / "socket")
    monkeypatch.setenv("HASCHED_TOKEN", "mine\n")
    found = config.load_config()
    assert (found.endpoints[0].url, found.token) == ("https://ctl:1", "mine")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "  \n", " # note\n"])
def test_a_file_as_people_save_it(tmp_path, encoding, ending):
    found = config.load_config(write(tmp_path / "c.toml", CLEAN.replace("\n", ending), encoding))
    assert ([each.url for each in found.endpoints], found.token) == (["http://127.0.0.1:1", "https://[::1]:2"], "abc")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('endpoints = ["http://ctl1:7700"]', "unencrypted"),
        ('endpoints = ["http://127.0.0.1.example.org:1"]', "unencrypted"),
        ('endpoints = ["http://127.0.0.1@example.org"]', "not an endpoint"),
        ('endpoints = ["ctl1:7700"]', "not an endpoint"),
        ('endpoints = ["https://ctl1:99999"]', "not an endpoint"),
        ('endpoints = ["https://ctl1..org"]', "not an endpoint"),
        ('endpoints = "https://ctl1, https://ctl2"', "expected a list such as"),
        ('endpoints = ["https://ctl1"]\ntoken = hs_1', "line 2.*text goes in straight quotes"),
        ("endpoints = [7700]", "expected text in quotes, not 7700"),
        ('endpoint = ["https://ctl1"]', "did you mean 'endpoints'"),
        ('endpoints = ["https://ctl1"]\ntoken = "a\\nb"', "copy it again"),
        ('token = "a"\ntoken = "b"\n', "not valid TOML"),
        ("", "must list the controllers"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, text, words):
    with pytest.raises(ConfigError, match=f"c.toml:? .*{words}"):
        config.load_config(write(tmp_path / "c.toml", text))


def test_a_lone_endpoint_needs_no_brackets(tmp_path):
    assert config.load_config(write(tmp_path / "c.toml", 'endpoints = "https://ctl1"')).endpoints[0].host == "ctl1"


def test_a_job_does_without_a_config_that_is_only_on_the_host_of_its_submission(tmp_path, monkeypatch):
    for name, value in (("CONFIG", tmp_path / "c.toml"), ("SOCKET", tmp_path / "socket"), ("JOB_ID", 7)):
        monkeypatch.setenv(f"HASCHED_{name}", str(value))
    assert config.load_config().endpoints[0].path == str(tmp_path / "socket")
    with pytest.raises(ConfigError, match="cannot read"):
        config.load_config(tmp_path / "c.toml")
    write(tmp_path / "c.toml")
    assert config.load_config().token == "abc"


def test_a_job_does_not_inherit_a_config_whose_token_its_submitter_overrode(monkeypatch):
    monkeypatch.setenv("HASCHED_CONFIG", "admin.toml")
    assert surroundings()["env"]["HASCHED_CONFIG"] == "admin.toml"
    monkeypatch.setenv("HASCHED_TOKEN", "anns")
    assert surroundings()["env"].keys().isdisjoint({"HASCHED_CONFIG", "HASCHED_TOKEN"})
