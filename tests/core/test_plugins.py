import json
import os
import subprocess
import sys

import pytest

from hasched.core import Core
from hasched.core.admission import check_config
from hasched.core.interfaces import Picker, PolicyKey, ResourceKind
from hasched.core.pickers import Fcfs
from hasched.core.plugins import Plugins, required
from hasched.model.decisions import Capacity
from hasched.model.errors import Invalid
from hasched.model.events import Claimed
from tests.core.example import ROOT, install_example
from tests.core.rig import Rig, config_of, gpus

DISKIO = """
[resources.diskio]
kind = "diskio"
[resources.diskio.options]
read = 1589
write = 851.2
total = 963.2
blocks = { 4k = { read = 1.75, write = 5.09 }, 1M = { read = 1, write = 1 } }
profiles.nvme = { total = 5000 }
"""
IO = "rusage[diskio.read=20:diskio.write=30:diskio.block={}]"


def test_five_jobs_fit_the_disk_and_the_sixth_pends():
    rig = Rig(DISKIO, hosts=1, cpus=16)
    array = rig.submit(IO.format("4k"), size=6)
    assert len(rig.round()) == 5
    assert rig.last.decisions[0] == Capacity("w1", {"diskio.read": 1589, "diskio.write": 851.2, "diskio.total": 963.2})
    assert rig.shares(2)[0].amounts == {"diskio.read": 35, "diskio.write": 152.7, "diskio.total": 187.7}
    rig.core = Core.load(rig.core.save())
    assert rig.why(array).details["turned_away.diskio.total"] == 1
    rig.end(2)
    assert rig.round() == [7]


@pytest.mark.parametrize(("block", "cost"), [("1k", 187.7), ("512k", 187.7), ("1M", 50), ("4MB", 50)])
def test_a_block_size_takes_the_next_smaller_entry(block, cost):
    rig = Rig(DISKIO, hosts=1)
    assert rig.shares(rig.start(IO.format(block)))[0].amounts["diskio.total"] == cost


def test_each_host_has_its_own_profile():
    rig = Rig(DISKIO, hosts=1)
    rig.host("fast", attributes={"disk": "nvme"})
    (share,) = rig.shares(rig.start("rusage[diskio.write=1000]"))
    assert (share.host, share.amounts) == ("fast", {"diskio.total": 1000})


def test_capacities_are_sent_once_again_when_void_and_withdrawn_with_the_resource():
    rig = Rig(DISKIO, hosts=1)
    sent = rig.decide()
    assert (len(sent), rig.decide()) == (1, ())
    rig.push(Claimed(0, 2, "c1"))
    assert rig.decide() == sent
    rig.confirm(sent[0])
    rig.configure("")
    assert rig.decide() == (Capacity("w1", {}),)


class Sulky(Fcfs):
    def next_job(self):
        raise RuntimeError("no")


class Liar(Fcfs):
    def next_job(self):
        return self.job

    def on_job_added(self, job):
        super().on_job_added(job)
        self.job = job


class Shaky(PolicyKey):
    def hosts(self, choice):
        return [1, 2, 3, 4, 5]

    def cards(self, choice, chosen):
        return 1 / 0


class Costly(ResourceKind):
    def capacity(self, host):
        return {"": 1}

    def cost(self, host, request):
        return {"": -request[""]}


FAULTY = Plugins(
    pickers={"sulky": Sulky, "liar": Liar, "bare": Picker, "alien": dict},
    policies={"shaky": Shaky, "blank": PolicyKey},
    resources={"costly": Costly},
)


@pytest.mark.parametrize(
    ("setting", "name"), [("picker", "sulky"), ("picker", "liar"), ("host_policy", "shaky"), ("gpu_policy", "shaky")]
)
def test_a_plugin_that_fails_is_reported_by_name_and_jobs_still_start(setting, name):
    rig = Rig(f'[scheduler]\n{setting} = "{name}"', hosts=2, gpus=gpus(2), core=Core(plugins=FAULTY))
    rig.start(gpus=1)
    (problem,) = rig.last.problems
    assert f"'{name}' failed" in problem
    rig.start(gpus=1)


def test_a_resource_plugin_that_fails_holds_up_only_the_jobs_that_use_it():
    rig = Rig('[resources.x]\nkind = "costly"', hosts=1, core=Core(plugins=FAULTY))
    assert "'costly' failed" in rig.pend("rusage[x=1]").text
    assert "'costly' failed" in rig.last.problems[0]
    rig.start()


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ('picker = "bare"', "lacks begin_round"),
        ('picker = "alien"', "not a subclass"),
        ('host_policy = "blank"', "incomplete"),
    ],
)
def test_an_incomplete_plugin_is_refused_with_the_config(setting, words):
    with pytest.raises(Invalid, match=words):
        check_config(config_of(f"[scheduler]\n{setting}"), FAULTY)


def test_a_config_names_the_plugins_that_it_needs():
    needed = required(config_of(DISKIO + '[queues.a]\nhost_policy = "Random"'))
    assert needed == {
        "pickers": ["adaptive"],
        "policies": ["balance", "binpack", "numa", "random"],
        "resources": ["diskio"],
    }


def test_the_example_package_installs_and_runs(tmp_path):
    script = """
from pathlib import Path
from hasched.core import Core
from hasched.core.admission import check_config
from hasched.core.plugins import discover
from tests.core.example import ROOT, install_example
from tests.core.rig import Rig
rig = Rig(Path("examples/plugin/cluster.toml").read_text(), core=Core(plugins=discover()))
check_config(rig.core.config)
rig.host(attributes={"psu_efficiency": 0.8})
for limit in (None, 300, 100):
    rig.submit("rusage[power.watts=400]", time_limit=limit)
print([rig.round(), rig.shares(3)[0].amounts["power.watts"], len(rig.last.problems)])
"""
    env = os.environ | install_example(tmp_path)
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=env, capture_output=True, check=True)
    assert json.loads(done.stdout) == [[3, 2], 500, 0]
