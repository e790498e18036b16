import pytest

from hasched.model.errors import Invalid
from hasched.options.crontab import read_crontab


def test_options_are_for_the_next_entry_and_variables_for_all_later_ones():
    entries, warnings = read_crontab(
        '# a remark\nDIR="/my data"\n#SCRON -p high\n  #SCRON -A sub1 # why\n\n@hourly ls "$DIR" $DIRS $HOME\n'
        "DIR = /b\n1-5,30\t8-17/2  * * wed A=1 ${DIR}/run  +%F # kept\n"
    )
    assert [entry[:3] for entry in entries] == [
        (6, "@hourly", 'ls "/my data" $DIRS $HOME'),
        (8, "1-5,30 8-17/2 * * wed", "A=1 /b/run  +%F # kept"),
    ]
    first, second = (entry.options.settings for entry in entries)
    assert (first["queue"], first["project"], second, warnings) == ("high", "sub1", {"flavor": "slurm"}, [])


@pytest.mark.parametrize("line", ["#SBATCH -t 5", "#scron -t 5", "#SCRON -t 5", "MAILTO=ann", "CRON_TZ=UTC"])
def test_a_line_without_effect_draws_a_warning(line):
    (warning,) = read_crontab(f"@daily true\n{line}\n")[1]
    assert warning.startswith("line 2")


@pytest.mark.parametrize("line", ["30 2 * * *", "@daily", "#SCRON --nonsense", "#SCRON -J a b", "#SCRON -J 'a"])
def test_a_bad_line_is_named(line):
    with pytest.raises(Invalid, match=r"^line 2: "):
        read_crontab(f"\n{line}\n@daily true\n")
