"""docs/users/lsf.md lists the options that the code has. `python -m tests.compat.test_lsf_docs` prints the table."""

from hasched.compat.lsf import bjobs, bkill, bmod, bpeek, bqueues, bsub
from hasched.compat.lsf.selecting import NOT_SELECTING, SELECTING
from hasched.options.lsf import LSF
from tests.compat.test_option_docs import DOCS, option_table

CHOOSING = [*SELECTING, *NOT_SELECTING]
LISTING = [option for option in bjobs.BJOBS_OPTIONS if option in bjobs.BHIST_OPTIONS and option not in CHOOSING]
OWN = {
    "bjobs": bjobs.BJOBS_OPTIONS,
    "bhist": bjobs.BHIST_OPTIONS,
    "bkill": bkill.BKILL_OPTIONS,
    "bmod": bmod.OWN_OPTIONS,
    "bpeek": bpeek.OPTIONS,
}
TABLES = {
    "LSF": LSF.options,
    "bsub": bsub.OPTIONS,
    "Choosing": CHOOSING,
    "bjobs, bhist": LISTING,
    **{name: [each for each in options if each not in (*CHOOSING, *LISTING)] for name, options in OWN.items()},
    "bqueues": bqueues.BQUEUES_OPTIONS,
    "bhosts": bqueues.BHOSTS_OPTIONS,
}


def test_the_table_of_options_is_current():
    assert f"\n\n{option_table(TABLES)}\n\n" in (DOCS / "users/lsf.md").read_text() + "\n"


if __name__ == "__main__":
    print(option_table(TABLES))
