"""Runs an import from the files to the checked text of a config."""

from dataclasses import dataclass
from pathlib import Path

from hasched.core.admission import check_config
from hasched.migrate.accounts import Accounts
from hasched.migrate.draft import Draft
from hasched.migrate.hosts import Hosts
from hasched.migrate.keys import KNOWN, explain
from hasched.migrate.limits import Limits
from hasched.migrate.notes import Fate, Ledger
from hasched.migrate.policy import carry_policy, remark_on_defaults
from hasched.migrate.pools import carry_pools
from hasched.migrate.queues import Queues
from hasched.migrate.syntax import Reader
from hasched.model.config import Config
from hasched.model.configfile import parse_config
from hasched.model.errors import Invalid


@dataclass
class Imported:
    text: str
    config: Config
    ledger: Ledger


def import_slurm(path: Path, dump: Path | None = None) -> Imported:
    """Raises `OSError` for a file that cannot be opened, and `Invalid` for one that is not Slurm's or past a bound."""
    ledger = Ledger()
    reader, draft = Reader(ledger), Draft(ledger)
    reader.read(path)
    files = reader.files
    if not files.records and KNOWN.isdisjoint(files.settings.keys() - {"name", "default"}):
        problems = [*ledger.lines(), ""]
        raise Invalid(f"{path} has none of Slurm's settings; name the cluster's slurm.conf. {problems[0]}".strip(". "))
    if str(path) != "-" and (gres := path.with_name("gres.conf")).is_file():
        reader.read(gres, "gres")
    if dump:
        reader.read_dump(dump)

    carry_policy(files.settings, draft, ledger)
    hosts = Hosts(files, draft, ledger)
    partitions = Queues(files, hosts, draft, ledger).partitions
    carry_pools(files.settings, hosts.cloud, partitions, draft, ledger)
    remark_on_defaults(files.settings, str(path), ledger)
    if not partitions:
        ledger.remark(Fate.CHANGED, str(path), "there is no partition, so all hosts are in one queue, normal")
    if dump:
        accounts = Accounts(files, draft, ledger)
        Limits(files.settings, draft, ledger).carry(accounts, partitions)
        accounts.guard(partitions, str(dump))
    for partition in () if dump else partitions:
        if "projects" in partition.table:
            text = "without --accounts, anybody may name any project and nobody has a default one; import a dump too"
            ledger.note(Fate.CHANGED, text, *map(partition.record.get, ("allowaccounts", "denyaccounts")))
    for setting in ledger.unsettled():
        ledger.note(*explain(setting), setting)

    text = draft.text(str(path))
    config = parse_config(text, f"the config that {path} comes to")
    check_config(config)
    return Imported(text, config, ledger)
