import os
import random
import re
import shutil
import tomllib
from pathlib import Path

import pytest

from hasched.cli.main import main
from hasched.migrate.importer import import_slurm
from hasched.migrate.keys import SCOPES
from hasched.model.config import Cap
from hasched.model.errors import Invalid

LAB = Path(__file__).parent / "lab"
GUIDE = Path(__file__).parents[2] / "docs" / "operators/coming-from-slurm.md"
SEEDS = int(os.environ.get("HASCHED_TEST_SEEDS", "30"))
NODES = "NodeName=n[1-4] CPUs=4\n"


@pytest.fixture(scope="module")
def lab():
    return import_slurm(LAB / "slurm.conf", LAB / "accounts.cfg")


@pytest.fixture
def imported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(text, dump=None, **others):
        for name, content in {"slurm": text, **others}.items():
            Path(f"{name}.conf").write_bytes(content if isinstance(content, bytes) else content.encode())
        if dump:
            Path("dump").write_text(dump)
        result = import_slurm(Path("slurm.conf"), dump and Path("dump"))
        return result.config, "\n".join(result.ledger.lines())

    return run


def test_partitions_become_queues(lab):
    batch, gpu, urgent, spare, old = lab.config.queues.values()
    assert (batch.default, batch.hosts) == (True, ("r1n01", "r1n02", "r2n01", "r2n02", "big"))
    assert (batch.default_time, batch.max_time, batch.max_hosts) == (3600, 7 * 86400, 4)
    assert (batch.default_mem_per_cpu, batch.max_mem_per_cpu, batch.max_mem_per_host) == (2000, 8192, None)
    assert (gpu.users, gpu.default_mem_per_gpu, gpu.max_time) == (("@ml", "@vision"), 16000, 86400)
    assert (urgent.max_time, urgent.default_mem_per_host, urgent.default_mem_per_cpu) == (91 * 60, 4096, None)
    assert (urgent.preempts, urgent.preempt_grace, urgent.projects) == (("batch", "spare"), 120, ("physics",))
    assert [queue.priority for queue in lab.config.queues.values()] == [1, 1, 10, 0, 1]
    assert (spare.hosts, spare.max_time, spare.projects) == ((), None, ("?*", "~biology"))
    assert (old.hosts, old.open) == (("~*",), False)


def test_hosts_keep_their_features_resources_and_sizes(lab):
    hosts = lab.config.hosts
    rack = hosts["r1n01,r1n02,r2n01,r2n02"]
    assert (rack.tags, rack.resources) == (("ib", "skylake"), {"scratch": 102400})
    assert rack.attributes == {"slurm_cpus": 32, "slurm_mem": 128000, "slurm_weight": 1}
    assert (hosts["big"].attributes["slurm_mem"], hosts["big"].resources) == (1020000, {"fpga": 2})
    assert [hosts[name].attributes["slurm_gpus"] for name in ("gpu1", "gpu2")] == ["a100:4", "l40s:2"]
    assert lab.config.groups.hosts == {"fast": ("r1n01", "r1n02", "r2n01", "r2n02")}
    assert {name: each.total for name, each in lab.config.resources.items()} == {
        "matlab": 10,
        "ansys_hpc": 2,
        "stata": 1,
    }


def test_accounts_become_projects_with_their_limits(lab):
    config = lab.config
    assert {name: (each.parent, each.shares, each.users) for name, each in config.projects.items()} == {
        "root": ("", 1, ("root",)),
        "science": ("", 30, ("~*",)),
        "physics": ("science", 2, ("ada", "bo")),
        "biology": ("science", 1, ("bo", "cy")),
    }
    assert (config.users["ada"].shares, config.users["bo"].project) == (3, "biology")
    assert (config.qos["high"].users, config.qos["high"].priority) == (("ada",), 100)
    assert config.limits["science"].caps == {"cpus": Cap(100), "mem": Cap(512000), "matlab": Cap(4)}
    jobs = {
        (limit.projects, limit.users, limit.per): limit.caps["jobs"].value
        for limit in config.limits.values()
        if "jobs" in limit.caps and not limit.queues
    }
    assert jobs == {
        (("physics",), ("ada",), ()): 80,
        (("physics",), ("~ada",), ("user",)): 50,
        (("biology",), (), ("user",)): 5,
    }
    each = config.limits["qos-gpu-user"]
    assert (each.queues, each.per, each.caps) == (("gpu",), ("user",), {"gpus": Cap(2)})
    budget = config.budgets["physics"]
    assert (budget.cpu_hours, budget.gpu_hours, budget.period) == (10000, 100, "month")


def test_every_setting_changes_the_config_or_is_listed(lab, tmp_path):
    listed = "\n".join(lab.ledger.lines())
    shutil.copytree(LAB, tmp_path, dirs_exist_ok=True)
    silent = set()
    for name in ("slurm.conf", "conf.d/otter-nodes.conf", "gres.conf", "accounts.cfg"):
        text = (LAB / name).read_text()
        pattern = r":(\w+)[+-]?=('[^']*'|gres/gpu:|[^:\n])*" if "accounts" in name else r'(\w+)=("[^"]*"|\S)*'
        for found in re.finditer(pattern, text):
            line = text.count("\n", 0, found.start()) + 1
            if not re.search(rf"/{name}:{line}: (.* )?{found[1]}=", listed):
                (tmp_path / name).write_text(text[: found.start()] + text[found.end() :])
                if import_slurm(tmp_path / "slurm.conf", tmp_path / "accounts.cfg").config == lab.config:
                    silent.add(found[0].strip(":"))
        (tmp_path / name).write_text(text)
    # Each of these only says what would hold without it, or gives way to a setting that is listed.
    assert silent == {
        "Default=yes",
        "QOS='normal'",
        "MaxTime=1-12:30",
        "State=UP",
        "State=UNKNOWN",
        "Nodes=",
        "Fairshare=1",
        "DefaultAccount='root'",
        "DefaultAccount='physics'",
        "DefaultAccount='biology'",
    }


def test_the_command_needs_no_cluster_and_shows_no_password(capsysbinary, tmp_path, monkeypatch):
    monkeypatch.setenv("HASCHED_CONFIG", str(tmp_path / "none.toml"))
    assert main(["config", "import", str(LAB / "slurm.conf")]) == 0
    out, err = (each.decode() for each in capsysbinary.readouterr())
    assert tomllib.loads(out)["cluster"]["name"] == "otter"
    assert "slurm.conf:34: MaxMemPerCPU=8G: changed: " in err and "hunter2" not in out + err
    (tmp_path / "slurm.conf").write_text("PartitionName=a\x1b[2J\nPartitionName=b MaxTime=soon")
    assert main(["config", "import", str(tmp_path / "slurm.conf")]) == 1
    out, err = capsysbinary.readouterr()
    assert b":2: MaxTime=soon: unreadable: " in err and b"\x1b" not in out + err
    assert main(["config", "import", str(tmp_path / "missing")]) == 2
    assert main(["config", "import", str(GUIDE.with_name("runbook.md"))]) == 2


@pytest.mark.parametrize(
    ("written", "minutes"),
    [("60", 60), ("10:30", 11), ("2:00:00", 120), ("7-0", 10080), ("1-2:03", 1563), ("infinite", 0), ("365000-0", 0)],
)
def test_times(imported, written, minutes):
    assert imported(f"PartitionName=a MaxTime={written}")[0].queues["a"].max_time == (minutes * 60 or None)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.rstrip().encode() + b" # caf\xe9",
        lambda text: text.replace("=", " = ").replace(" ", "\t"),
        lambda text: text.replace(",\\\n", ", \\  # more\n# n9, \\\n    "),
        lambda text: re.sub(r"\w+=", lambda key: key[0].upper(), text),
    ],
)
def test_a_file_reads_alike_however_it_was_saved(imported, save):
    text = NODES + 'PartitionName=a Nodes=n1,\\\nn[2-3] MaxTime="5"\nPartitionName=b Nodes= Default=YES\n'
    config, _ = imported(save(text))
    assert config == imported(text)[0]
    assert (config.queues["a"].hosts, config.queues["b"].default) == (("n1", "n2", "n3"), True)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("KilWait=3", ":2: KilWait=3: left out: this key is not known here; did you mean 'KillWait'?"),
        ("KillWait=3\nKillWait=4", ":2: KillWait=3: not needed: it has no effect"),
        ("NodeName=m REPLACE_IT CPUs=2", ":2: REPLACE_IT: unreadable"),
        ("NodeName=m[1-999999999]", "unreadable: [1-999999999] is not a range"),
        ("NodeName=m[1-999]x[1-999]", "more than 100000 hosts"),
        ("NodeName=n2", "n2 is defined above already"),
        ("NodeName=m Gres=no_consume", "Gres=no_consume: unreadable"),
        ("NodeName=m Gres=vram:no_consume:24G", "jobs use up vram here"),
        ("Include slurm.conf", "in a loop"),
        ("Include /nowhere/x.conf", ":2: Include=/nowhere/x.conf: unreadable: there is no such file"),
        ("Include /dev/null", "not a plain file"),
        ("PartitionName=a Nodes=n1,n9", "no NodeName defines n9"),
        ("PartitionName=a MaxTime=5 DefaultTime=6", "DefaultTime=6: changed"),
        ("PartitionName=a Nodes=ALL", "no partition is the default"),
        ("PartitionName=a DefMemPerCPU=1 DefMemPerNode=2", "DefMemPerCPU=1: not needed: it has no effect"),
        ("PartitionName=DEFAULT MaxTime=5", "MaxTime=5: not needed: it has no effect"),
        ("PreemptType=preempt/qos", "left out: only queues preempt"),
        ("DownNodes=n[1-2] Reason=x", "hasched workers drain 'n1,n2'"),
    ],
)
def test_what_is_not_carried_is_listed(imported, text, said):
    assert said in imported(NODES + text)[1]


def test_a_list_that_cannot_be_read_admits_nobody(imported):
    queue = imported("PartitionName=a AllowGroups=x* DenyAccounts=y*")[0].queues["a"]
    assert (queue.users, queue.projects) == (("~*",), ("~*",))


def test_includes_are_found_beside_a_file_that_was_copied(imported):
    config, _ = imported("INCLUDE /no/such/etc/one.conf\ninclude tw*.conf", one=NODES, two="PartitionName=a Nodes=n1")
    assert (list(config.hosts), list(config.queues)) == (["n[1-4]"], ["a"])


def test_files_that_include_each_other_many_times_over_are_refused(imported):
    with pytest.raises(Invalid, match="at most 1,000 files"):
        imported("Include f0.conf", **{f"f{n}": f"Include f{n + 1}.conf\n" * 9 for n in range(9)})


def test_victims_of_several_modes_get_the_gentlest(imported):
    config, listed = imported(
        NODES + "PreemptType=preempt/partition_prio PreemptMode=CANCEL\nPartitionName=DEFAULT Nodes=n1\n"
        "PartitionName=a\nPartitionName=b PreemptMode=requeue\nPartitionName=safe PreemptMode=off\n"
        "PartitionName=apart Nodes=n2\nPartitionName=top Priority=2"
    )
    top = config.queues["top"]
    assert (top.preempts, top.preempt_mode, top.preempt_grace) == (("a", "b"), "requeue", 30)
    assert "so it will requeue those of a too" in listed


def test_limits_that_slurm_did_not_enforce_are_pointed_out(imported):
    config, listed = imported("PartitionName=a", "Parent - root\nAccount - x:GrpTRESMins=cpu=60:QOS='long'\nUser - u")
    assert (config.queues["a"].projects, config.budgets["x"].period, list(config.qos)) == ((), "243h", ["long"])
    assert "without AccountingStorageEnforce=limits" in listed and "lacks the priority and limits of long" in listed


def test_a_mangled_lab_still_gives_a_valid_config(tmp_path):
    shutil.copytree(LAB, tmp_path, dirs_exist_ok=True)
    odd = [
        "",
        "0",
        "-1",
        "ALL",
        "DEFAULT",
        "root",
        "a*",
        "4294967295",
        "9999P",
        "n[1-",
        '"',
        "\x7f",
        "é",
        "mem",
        "fast",
    ]
    for seed in range(SEEDS):
        rng = random.Random(seed)
        for name in ("slurm.conf", "conf.d/otter-nodes.conf", "gres.conf", "accounts.cfg"):
            parts = re.split(r"((?<=[=',:])[\w.-]+)", (LAB / name).read_text())
            for at in range(1, len(parts), 2):
                parts[at] = rng.choice(odd) if rng.random() < 0.12 and parts[at] != "Otter" else parts[at]
            (tmp_path / name).write_text("".join(parts))
        assert import_slurm(tmp_path / "slurm.conf", tmp_path / "accounts.cfg").config.queues, seed


TITLES = {
    "": "The cluster",
    "partitionname": "PartitionName",
    "nodename": "NodeName",
    "nodeset": "NodeSet",
    "gres": "gres.conf",
    "account": "Accounts and users",
    "qos": "QoS",
}


def guide_tables():
    lines = []
    for scope, title in TITLES.items():
        lines += [f"### {title}", "", "| Slurm | Here |", "|---|---|"]
        for row in SCOPES[scope]:
            advice = row.advice.replace("[", "\\[").replace("*", "\\*")
            here = f"`{row.ours}`" if row.ours else f"{row.fate.value.capitalize()}: {advice}"
            lines.append(f"| {', '.join(f'`{key}`' for key in row.keys.split())} | {here} |")
        lines.append("")
    return "\n".join(lines)


def test_the_guide_has_the_table_of_keys():
    assert GUIDE.read_text().endswith(guide_tables()), "print it with: python -m tests.migrate.test_import"


def test_the_lab_has_every_key_that_the_table_promises(lab):
    def has(table, path):
        inner = [] if not path else table.values() if path[0] == "*" else [table[path[0]]] if path[0] in table else []
        return not path or any(has(each, path[1:]) for each in inner)

    promised = {row.ours for rows in SCOPES.values() for row in rows if row.ours}
    document = tomllib.loads(lab.text)
    assert {path for path in promised if not has(document, path.split("."))} == {"scheduler.backfill"} | {
        path for path in promised if path.startswith(("pools.", "mail."))
    }


def test_cloud_nodes_become_pools_that_never_run_slurms_programs(imported):
    config, notes = imported(
        "ResumeProgram=/opt/up SuspendProgram=/opt/down SuspendTime=300 ResumeTimeout=900\n"
        f"{NODES}NodeName=DEFAULT State=CLOUD CPUs=8 RealMemory=30000\n"
        "NodeName=vm-[0-9] Features=spot\nNodeName=vm-g[1-2] Gres=gpu:t4:2,nic:1\n"
        "PartitionName=a Nodes=n[1-4],vm-[0-9] Default=YES\nPartitionName=b Nodes=vm-[8-9],vm-g[1-2] SuspendTime=-1"
    )
    assert {name: (each.max, each.idle_after > 1e8) for name, each in config.pools.items()} == {
        "vm-pool": (8, False),
        "vm-pool2": (2, True),
        "vm-pool3": (2, True),
    }
    plain, _, gpu = config.pools.values()
    assert (plain.cpus, plain.mem, plain.tags, plain.idle_after, plain.join_timeout) == (8, 30000, ("spot",), 300, 900)
    assert (gpu.gpus, gpu.gpu_model, config.hosts["vm-pool3-*"].resources) == (2, "t4", {"nic": 1})
    assert [queue.hosts[-2:] for queue in config.queues.values()] == [
        ("vm-pool-*", "vm-pool2-*"),
        ("vm-pool2-*", "vm-pool3-*"),
    ]
    assert (
        "/opt/" not in repr(config) and f"ResumeProgram=/opt/up: changed: it is not run; write {gpu.start[0]}" in notes
    )


@pytest.mark.parametrize("nodes", [NODES, "NodeName=c[1-5001] State=CLOUD", "NodeName=c State=CLOUD Gres=gpu:65"])
def test_power_saving_that_no_pool_can_stand_for_is_listed(imported, nodes):
    config, notes = imported(f"SuspendTime=60\n{nodes}")
    assert not config.pools and "SuspendTime=60: left out" in notes
    assert ("State=CLOUD: left out" in notes) == ("CLOUD" in nodes)


@pytest.mark.parametrize(
    ("line", "mail", "note"),
    [
        ("MailDomain=lab.org", ("localhost", "lab.org"), "MailDomain=lab.org: changed"),
        ("MailProg=/usr/bin/smail", ("localhost", ""), "MailProg=/usr/bin/smail: changed"),
        ("MailProg=/bin/true MailDomain=lab.org", ("", ""), "not needed: no mail is sent"),
        ("MailDomain=a/b", ("localhost", ""), "MailDomain=a/b: unreadable"),
        ("", ("", ""), "there is no MailProg or MailDomain: no mail is sent"),
    ],
)
def test_mail_is_carried_over(imported, line, mail, note):
    config, notes = imported(NODES + line)
    assert (config.mail.server, config.mail.domain) == mail and note in notes


def test_the_builtin_scheduler_has_no_backfill(imported):
    scheduler = imported("SchedulerType=sched/builtin")[0].scheduler
    assert (scheduler.picker, scheduler.backfill) == ("priority", "none")


if __name__ == "__main__":
    print(guide_tables(), end="")
