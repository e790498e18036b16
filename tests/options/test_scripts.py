import time

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hasched.client.submission import complete
from hasched.model.errors import Invalid
from hasched.model.given import SOFT_FIELDS
from hasched.model.jobs import JobSpec
from hasched.options import lsf
from hasched.options.lsf import LSF
from hasched.options.native import NATIVE
from hasched.options.scripts import read_directives, read_script, split_words
from hasched.options.slurm import SLURM
from hasched.options.slurm_times import parse_point
from hasched.options.table import Layer, host_list
from hasched.options.translate import translate

AROUND = {"cwd": "/home/ada", "env": {"HOME": "/home/ada", "KEPT": "1", "OTHER": "2"}}
IMPLIED = {"flavor": ("slurm", "lsf"), "on_lost": ("requeue",), "stdout": ("slurm-%j.out", "slurm-%A_%a.out")}
IMPLIED["on_lost_fallback"] = ("requeue",)


def understand(script, *words, dialect=NATIVE):
    line = Layer()
    assert not dialect.scan(words, line)
    fields, _, warnings = translate([*read_directives(script, "job.sh"), line])
    return fields, warnings


def asked(directives, *words):
    """What the directives ask for beyond their dialect's defaults. It is a valid spec, and draws no warning."""
    fields, warnings = understand(f"#!/bin/sh\n{directives}\ntrue\n", *words)
    assert not warnings
    msgspec.convert(complete(fields | {"command": ["x"]}, AROUND), JobSpec)
    return {key: value for key, value in fields.items() if value not in IMPLIED.get(key, ()) and key != "as_given"}


def after(job, on, each=False):
    return {"job": job, "on": on, "each": each}


SBATCH = {
    "-n4": {"tasks": 4},
    "--ntasks 4  # it's four": {"tasks": 4},
    "--mem=4G#all": {"mem_per_host_mb": 4096},
    "-J \"a # b\" --comment='c d'": {"name": "a # b", "comment": "c d"},
    "-J first -J second": {"name": "second"},
    "-Hc2": {"hold": True, "cpus": 2},
    "--part=a,b --job-n x": {"queue": "a,b", "name": "x"},
    "-t 15": {"time_limit": 900},
    "-t 10:00": {"time_limit": 600},
    "-t 5:0:0": {"time_limit": 18000},
    "-t 0-6": {"time_limit": 21600},
    "-t 1-00:30": {"time_limit": 88200},
    "-t UNLIMITED": {"no_time_limit": True},
    "-t 0": {"no_time_limit": True},
    "-t 1:01": {"time_limit": 120},
    "-N 2-4": {"requests": ["{span[hosts=4]} || {span[hosts=3]} || {span[hosts=2]}"]},
    "-N 1-4 -n 2 --use-min-nodes": {"tasks": 2, "requests": ["{span[hosts=1]} || {span[hosts=2]}"]},
    "-N 1-4 -n 6 --ntasks-per-node 2": {"hosts": 3, "tasks": 6, "tasks_per_host": 2},
    "-N 1-4 -G 2": {"hosts": 1, "gpus_per_host": 2},
    "-n 2 --spread-job": {"tasks": 2, "requests": ["{span[hosts=2]} || {span[hosts=1]}"]},
    "-N 2 -n 30 -O": {"hosts": 2},
    "--mincpus 4": {"cpus": 4},
    "--mincpus 4 -n 9": {"tasks": 9, "hosts": 2},
    "--mincpus 4 --ntasks-per-node 3": {"tasks_per_host": 3, "cpus": 2},
    "--exclusive --mem-per-cpu 1G": {"exclusive": True, "mem_per_host_mb": 0},
    "--tmp 2G --gres scratch:40G": {"requests": ["rusage[scratch=40960/host]", "select[tmp>=2048MB]"]},
    "-C 'GPU_MEM:80GB&a'": {"requests": ["select['GPU_MEM:80GB' && a]"]},
    "-C [a|b]": {"requests": ["{select[a]} || {select[b]}"]},
    "-d afterok:1?afterany:2": {
        "after": [after(1, "done") | {"group": 1}, after(2, "ended") | {"group": 1}],
        "singleton": False,
    },
    "--kill-on-invalid-dep=yes --mail-type=NONE -v": {"unmet_is_cancel": True, "mail_type": "NONE"},
    "--mem=0": {"mem_per_host_mb": 0},
    "--mem 400": {"mem_per_host_mb": 400},
    "--mem=220Gb": {"mem_per_host_mb": 225280},
    "--mem-per-cpu=12g -c 2": {"mem_mb": 24576, "cpus": 2},
    "-a [0-4]": {"array": "0-4"},
    "--array=100,200,300": {"array": "100,200,300"},
    "--array=500-17000:1000%26": {"array": "500-17000:1000%26"},
    "--gres=gpu": {"gpus_per_host": 1},
    "--gres=gpu:a100": {"gpus_per_host": 1, "gpu_models": ["a100"]},
    "--gres=gpu:2080:4,fpga:2": {"gpus_per_host": 4, "gpu_models": ["2080"], "requests": ["rusage[fpga=2/host]"]},
    "-G 4 -N 2": {"gpus_per_host": 2, "hosts": 2},
    "-G 4 -n 4": {"gpus": 1, "tasks": 4},
    "-G 1 -n 4": {"gpus_per_host": 1, "tasks": 4, "hosts": 1},
    "-G 4 --gpus-per-task 2": {"gpus": 2, "tasks": 2},
    "-G 4 --gpus-per-node 2": {"gpus_per_host": 2, "hosts": 2},
    "-n 8 --gpus-per-task 1 --gres gpu:4": {"gpus_per_host": 4, "tasks": 8, "tasks_per_host": 4},
    "-G 2 --ntasks-per-gpu 2": {"gpus_per_host": 2, "tasks": 4, "hosts": 1},
    "--gres=gpu:2 --cpus-per-gpu=3 --mem-per-gpu=1G": {"gpus_per_host": 2, "cpus": 6, "mem_per_host_mb": 2048},
    "-N 2 -n 4 --ntasks-per-node 8": {"hosts": 2, "tasks": 4},
    "-C a|b -L matlab:2": {"requests": ["select[a || b]", "rusage[matlab=2/job]"]},
    "-C 'a&(b|c)'": {"requests": ["select[a && (b || c)]"]},
    "-w n[08-09] -x m1,m2": {"include_hosts": ["n08", "n09"], "hosts": 2, "exclude_hosts": ["m1", "m2"]},
    "-w n[1-2] -N 1": {"only_hosts": ["n1", "n2"], "hosts": 1},
    "--dependency=singleton": {"singleton": True},
    "-d afterok:1:2,aftercorr:3": {
        "after": [after(1, "done"), after(2, "done"), after(3, "done", True)],
        "singleton": False,
    },
    "--signal B:USR2@30": {"warning": {"signal": "USR2", "before": 30, "to": "main"}},
    "--signal=10": {"warning": {"signal": "USR1", "before": 60, "to": "steps"}},
    "--no-requeue --nice -m block": {"on_lost": "fail", "priority": -100},
    "--open-mode=append -o %x-%J.out -e err": {"append": True, "stdout": "%x-%J.out", "stderr": "err"},
    "\u00a0-n\u00a04": {"tasks": 4},
}
BSUB = {
    "-W 10:00": {"time_limit": 36000},
    "-W 15": {"time_limit": 900},
    "-n 4,6 -x": {"tasks": 4, "max_tasks": 6, "exclusive": True},
    "-n4": {"tasks": 4},
    "-M 2000000": {"mem_limit": "2000000"},
    "-M 4GB": {"mem_limit": "4GB"},
    '-R span[hosts=1] -R "select[a && b]"': {"requests": ["span[hosts=1]", "select[a && b]"]},
    "-J name[1-9]": {"name": "name", "array": "1-9"},
    '-J "name[1-9:2]%3"': {"name": "name", "array": "1-9:2%3"},
    "-gpu num=2": {"gpus": 0, "gpus_per_host": 2},
    "-gpu -": {"gpus": 0, "gpus_per_host": 1},
    '-gpu "num=1/task:mode=exclusive_process:gmodel=V100"': {"gpus": 1, "gpus_per_host": 0, "gpu_models": ["V100"]},
    '-m "a b" -q "x y"': {"only_hosts": ["a", "b"], "queue": "x,y"},
    "-o %J.%I.out": {"stdout": "%J.%I.out", "append": True},
    "-oo logs/ -eo err": {"stdout": "logs/%J.out", "stderr": "err"},
    "-w 'done(1) && exit(2) && 3[*]'": {"after": [after(1, "done"), after(2, "failed"), after(3, "done", True)]},
    "-wa URG -wt 2": {"warning": {"signal": "URG", "before": 120, "to": "all"}},
}


@pytest.mark.parametrize(("line", "fields"), SBATCH.items())
def test_sbatch(line, fields):
    assert asked(f"#SBATCH {line}") == fields


@pytest.mark.parametrize(("line", "fields"), BSUB.items())
def test_bsub(line, fields):
    assert asked(f"#BSUB {line}") == fields


def test_each_dialect_brings_its_own_defaults():
    assert understand("#SBATCH -H")[0] == {
        "flavor": "slurm",
        "hold": True,
        "on_lost": "requeue",
        "on_lost_fallback": "requeue",
        "stdout": "slurm-%j.out",
    }
    assert understand("#SBATCH -H", "--array", "1-2")[0]["stdout"] == "slurm-%A_%a.out"
    assert understand("#BSUB -H")[0] == {"flavor": "lsf", "hold": True}
    assert understand("#HASCHED --hold")[0] == {"hold": True}


def test_the_command_line_wins_then_our_own_directives():
    script = "#HASCHED -q own -P own -R own\n#SBATCH -p slurm -A slurm -J slurm -t 5 --mem-per-cpu=1G -c 2"
    assert asked(script, "-q", "line", "-c", "8", "-R", "line", "-t", "none") == {
        "queue": "line",
        "project": "own",
        "name": "slurm",
        "cpus": 8,
        "mem_mb": 8192,
        "requests": ["line"],
    }
    assert asked("#SBATCH --mem=9G --gres=gpu:4", "--mem", "1G", "--gpus", "1") == {"mem_mb": 1024, "gpus": 1}


def test_the_tables_read_command_lines_too():
    line = Layer()
    assert SLURM.scan(["--parsable", "-n2", "--wrap", "a b", "job.sh", "-n", "9"], line) == ["job.sh", "-n", "9"]
    fields, switches, _ = translate([*read_directives("#SBATCH -n 1\n#BSUB -x", "job.sh", SLURM), line])
    assert (fields["tasks"], "exclusive" in fields, switches) == (2, False, {"parsable": True, "wrap": "a b"})
    assert LSF.scan(["-K", "sleep", "-n"], Layer()) == ["sleep", "-n"]


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("echo\n#SBATCH -n 2", "job.sh:2: #SBATCH is ignored after the first command, in line 1"),
        ("  #SBATCH -n 2", "job.sh:1: ignored: a directive starts its line"),
        ("#sbatch -n 2", "in capitals"),
        ("#PBS -l nodes=2", "for another scheduler"),
        ("#SBATCH -H\n#BSUB -n 2", "job.sh:2: #BSUB lines are ignored"),
        ("\n#SBATCH --hint nomultithread", "job.sh:2: --hint is ignored"),
        ("#SBATCH -a 1-2 -o %x-%A.out", "all elements of the array append to %x-%A.out"),
        ("#SBATCH --exclusive=user", "takes whole hosts"),
        ("#BSUB -gpu num=1:mps=yes", "mps=yes is ignored"),
        ("#HASCHED -t 10", "taken as minutes"),
    ],
)
def test_what_is_not_taken_as_written_draws_a_warning(script, words):
    fields, warnings = understand(script)
    assert "tasks" not in fields
    assert len(warnings) == 1
    assert words in warnings[0]


def test_commented_out_directives_are_just_comments():
    assert asked("##SBATCH -n 2\n# SBATCH -n 3\n# #BSUB -n 4\n#SBATCHED\n\n#SBATCH\n#SBATCH # -n 5\n#SBATCH -c 6") == {
        "cpus": 6
    }


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("#SBATCH --reboot", "job.sh:1: --reboot is not supported"),
        ("#SBATCH -m round", "-m: 'round' is not known"),
        ("#SBATCH -b 13/01/31", "write the month first"),
        ("#SBATCH -F /no/such/file", "cannot read /no/such/file"),
        ("#SBATCH --ntask-per-node=2", "did you mean '--ntasks-per-node'"),
        ("#SBATCH -time=10", "did you mean '--time'"),
        ("#SBATCH --me=1G", "unknown option --me"),
        ("#SBATCH -J my job", "'job' is not an option"),
        ("#SBATCH --mem 4 G", "'G' is not an option"),
        ("#SBATCH -J --hold", "-J needs a value"),
        ("#SBATCH \u2013n 4", "typographic dash"),
        ("#SBATCH -J \u201cx\u201d", "typographic quote"),
        ('#SBATCH -J "x', "a quote is open"),
        ("#SBATCH -n 2 \\", "next line"),
        ("#SBATCH -n $N", "not a whole number"),
        ("#SBATCH -t 2h", "not a time limit"),
        ("#SBATCH -a 5-1", "backwards"),
        ("#SBATCH -d afterok:1?afterok:2,afterok:3", "not supported"),
        ("#SBATCH -d afterok:", "not a job id"),
        ("#SBATCH -C [a*2&b]", "not supported"),
        ("#SBATCH --gres=gpu:a:1,gpu:b:1", "not supported"),
        ("#SBATCH --mem=1G --mem-per-cpu=1G", "two ways"),
        ("#SBATCH -G 3 -N 2", "do not divide"),
        ("#SBATCH -G 4 -N 1 --gres gpu:2", "not 2 on each host"),
        ("#SBATCH -G 4 -n 1 --gpus-per-task 2", "not 2 for each task"),
        ("#SBATCH hetjob", "hetjob is not supported"),
        ("#BSUB -nnodes 2", "-nnodes is not supported"),
        ("#BSUB -nosuch", "unknown option"),
        ("#BSUB -W 1:00:00", "HOURS:MINUTES"),
        ("#BSUB -gpu num=1:glink=yes", "glink is not supported"),
        ("#BSUB -m 'a+2 others'", "not supported"),
        ("#HASCHED -n 6,4", "above the most"),
        ("#HASCHED -t 10:00", "hours or minutes"),
        ("#HASCHED --after ''", "not a job id"),
        ("#HASCHED --hold=no", "takes no value"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(line, words):
    with pytest.raises(Invalid) as caught:
        understand(line)
    assert words in str(caught.value)


@pytest.mark.parametrize(
    ("line", "env"),
    [
        ("#SBATCH --export=NONE", None),
        ("#SBATCH \"--export=ALL,A='1,2',B=x=y\"", AROUND["env"] | {"A": "1,2", "B": "x=y"}),
        ("#SBATCH --export=KEPT,UNSET", {"HOME": "/home/ada", "KEPT": "1", "PATH": "/usr/local/bin:/usr/bin:/bin"}),
        ('#BSUB -env "all, KEPT=3"', AROUND["env"] | {"KEPT": "3"}),
    ],
)
def test_exported_variables(line, env):
    assert complete(understand(line)[0], AROUND)["env"] == env


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("start", "ending"), [("", "\r\n"), ("", "\r"), ("\n \n", "\n")])
def test_a_script_as_people_save_it(tmp_path, encoding, start, ending):
    clean = "#!/bin/bash\n#SBATCH -J caf\u00e9\necho\n"
    (tmp_path / "job.sh").write_bytes((start + clean.replace("\n", ending)).encode(encoding))
    assert read_script(str(tmp_path / "job.sh")) == clean


@pytest.mark.parametrize(
    ("data", "words"), [(b"\x7fELF\0", "not a script"), (b" \n", "empty"), (b"#" * 2**23, "larger")], ids=range(3)
)
def test_a_file_that_is_no_script(tmp_path, data, words):
    (tmp_path / "job.sh").write_bytes(data)
    with pytest.raises(Invalid, match=words):
        read_script(str(tmp_path / "job.sh"))


def test_begin_times():
    now = time.mktime((2031, 3, 20, 12, 0, 0, 0, 0, -1))
    moments = [
        time.localtime(lsf.parse_begin(text, now))[:5] for text in ("9:30", "5:9:30", "2:29:9:30", "2033:1:2:9:30")
    ]
    assert moments == [(2031, 3, 21, 9, 30), (2031, 4, 5, 9, 30), (2032, 2, 29, 9, 30), (2033, 1, 2, 9, 30)]
    assert [time.localtime(asked(f"#SBATCH -b {text}")["begin"])[3] for text in ("12am", "4:00PM", "noon")] == [
        0,
        16,
        12,
    ]


@pytest.mark.parametrize(
    ("text", "past", "expected"),
    [
        ("122426", True, (2026, 12, 24, 0, 0)),
        ("1224", True, (2030, 12, 24, 0, 0)),
        ("1224", False, (2031, 12, 24, 0, 0)),
        ("3/1-9:30", False, (2032, 3, 1, 9, 30)),
        ("03.01.30-09:30:00", True, (2030, 3, 1, 9, 30)),
        ("teatime", True, (2031, 3, 20, 16, 0)),
        ("9am", False, (2031, 3, 21, 9, 0)),
        ("now-2days", True, (2031, 3, 18, 12, 0)),
    ],
)
def test_slurms_points_in_time(text, past, expected):
    now = time.mktime((2031, 3, 20, 12, 0, 0, 0, 0, -1))
    assert time.localtime(parse_point(text, past=past, now=now))[:5] == expected


def test_only_the_options_that_count_are_kept_as_given():
    script = "#SBATCH --mem-per-cpu=1G --gpus-per-node=a100:2 -C fast --nice"
    assert understand(script)[0]["as_given"] == [
        "constraint=fast",
        "gpus-per-node=a100:2",
        "mem-per-cpu=1024",
        "nice=100",
    ]
    assert understand(script, "--mem=1G", "-G1", dialect=SLURM)[0]["as_given"] == [
        "constraint=fast",
        "gpus=1",
        "nice=100",
    ]


def test_pbs_lines_are_read_beneath_slurms():
    script = "#PBS -N pbs -q long -j oe -k oe\n#PBS -l nodes=2:ppn=3,mem=4gb,arch=x86\n#SBATCH -J own"
    fields, _, warnings = translate(read_directives(script, "job.sh", SLURM, pbs=True))
    assert [fields[key] for key in ("name", "queue", "hosts", "tasks_per_host", "mem_per_host_mb")] == [
        "own",
        "long",
        2,
        3,
        4096,
    ]
    assert warnings == ["job.sh:1: #PBS -k oe is ignored", "job.sh:2: #PBS -l arch=x86 is ignored"]
    assert "queue" not in translate(read_directives(f"{script} --ignore-pbs", "job.sh", SLURM, pbs=True))[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_hosts_as_people_save_it(tmp_path, encoding):
    (tmp_path / "hosts").write_bytes("n1 # first\r\n\r\nn[2-3],n1\r\nn4*2".encode(encoding))
    assert asked(f"#SBATCH -F {tmp_path}/hosts")["include_hosts"] == ["n1", "n2", "n3", "n4"]


def test_host_lists():
    assert host_list("r[1-2]n[09-10], x r1n09") == ["r1n09", "r1n10", "r2n09", "r2n10", "x"]
    for text in ("n[1-", "n[2-1]", "n[a]", "n[1-999]m[1-999]", "n[1-999999999]"):
        with pytest.raises(Invalid):
            host_list(text)


def test_words_split_as_in_a_shell():
    assert split_words(r"""a"b c"'d' "" e\ f "g\"\h" # i""") == ["ab cd", "", "e f", 'g"\\h']


def test_every_field_of_a_job_has_an_option():
    values = ("1,2", "1", "2", "USR1", "host", "each", "fail", "lsf", "now")
    reached = set()
    for option in NATIVE.options:
        for value in values:
            try:
                reached |= option.effect(value).keys()
            except Invalid:
                continue
    from_surroundings = {"command", "script", "env", "cwd", "submit_host", "interactive", "lines"}
    only_in_slurm = {"all_gpus", "container_steps_only", *SOFT_FIELDS}
    assert set(JobSpec.__struct_fields__) - reached == from_surroundings | only_in_slurm


@st.composite
def directive_lines(draw):
    dialect = draw(st.sampled_from([NATIVE, SLURM, LSF]))
    names = st.sampled_from([name for option in dialect.options if option.effect for name in option.names])
    values = st.sampled_from(["0", "1", "3", "gpu:2", "''"]) | st.text("019:,-[]%@=/'gB \u00b2", max_size=8)
    return " ".join([dialect.marker, *map(" ".join, draw(st.lists(st.tuples(names, values), max_size=4)))])


@given(st.lists(directive_lines(), max_size=3))
def test_any_directives_give_job_fields_or_a_clear_error(lines):
    try:
        fields, _ = understand("\n".join(lines))
    except Invalid:
        return
    assert complete(fields, AROUND).keys() <= set(JobSpec.__struct_fields__)
