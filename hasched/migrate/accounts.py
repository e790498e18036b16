"""A dump of sacctmgr, as projects, users and QoS.

Slurm has a tree of associations: the cluster, accounts within accounts, and users within accounts. The accounts become
projects. The cluster is the top of the tree and no project, so the users right under it get a project `root` of their
own, beside the other accounts.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from hasched.migrate import values
from hasched.migrate.draft import Draft
from hasched.migrate.notes import Fate, Ledger, Record, Setting
from hasched.migrate.policy import flags, weight
from hasched.migrate.queues import NOBODY, Partition
from hasched.migrate.syntax import Files
from hasched.model.configcheck import MAX_PROJECT_DEPTH

ROOT = "root"
_SOME_PROJECT = "?*"
_PARENTS_SHARE = ("parent", str(2**31 - 1))
_SHARE_KEYS = ("fairshare", "shares", "share")


@dataclass
class Account:
    name: str
    parent: "Account | None"
    head: Setting | None = None
    record: Record = field(default_factory=dict)
    children: list[str] = field(default_factory=list)
    users: list[tuple[Setting, Record]] = field(default_factory=list)

    def lineage(self) -> Iterator["Account"]:
        """Itself first."""
        yield self
        if self.parent:
            yield from self.parent.lineage()


class Accounts:
    def __init__(self, files: Files, draft: Draft, ledger: Ledger) -> None:
        self._settings, self._draft, self._ledger = files.settings, draft, ledger
        self.tree = {ROOT: Account(ROOT, None)}
        self.qos: dict[str, tuple[Setting, Record]] = {}
        self._read(files)
        named = self.tree[ROOT].record.get("defaultqos")
        self.default_qos = named.value.lower() if named else "normal"
        self._projects()
        self._users()
        self._qos()

    def _read(self, files: Files) -> None:
        ledger = self._ledger
        parent: Account | None = self.tree[ROOT]
        for head, record in files.records:
            if head.scope not in ("cluster", "parent", "account", "user", "qos"):
                continue
            name = (ledger.take(head, values.name) or "").lower()
            if head.scope == "parent":
                if (parent := self.tree.get(name)) is None:
                    ledger.note(Fate.UNREADABLE, "no account above has this name; define it first", head)
            elif name and (head.scope == "cluster" or (head.scope, name) == ("account", ROOT)):
                root = self.tree[ROOT]
                root.head, root.record = root.head or head, root.record | record
            elif name and head.scope == "qos":
                self.qos[name] = head, record
            elif not name or parent is None:
                ledger.note(Fate.LEFT_OUT, "it or its parent is unreadable; fix that", head, *record.values())
            elif head.scope == "user":
                parent.users.append((head, record))
            elif name in self.tree or len(list(parent.lineage())) > MAX_PROJECT_DEPTH:
                text = f"it is defined above, or over {MAX_PROJECT_DEPTH} deep; remove or move it"
                ledger.note(Fate.UNREADABLE, text, head, *record.values())
            else:
                self.tree[name] = Account(name, parent, head, record)
                parent.children.append(name)

    def _shares(self, record: Record) -> tuple[int, Setting | None]:
        setting = next(filter(None, map(record.get, _SHARE_KEYS)), None)
        if setting and setting.value.lower() in (*_PARENTS_SHARE, "0"):
            text = "every user and project has shares of its own, so this has 1; its siblings' usage is not pooled"
            self._ledger.note(Fate.CHANGED, text, setting)
            return 1, setting
        return self._ledger.take(setting, values.number) or 1, setting

    def _projects(self) -> None:
        for account in self.tree.values():
            users = list(dict.fromkeys(head.value for head, _ in account.users))
            if account.parent is None:
                given = (account.record.get(key) for key in _SHARE_KEYS)
                self._ledger.note(Fate.NOT_NEEDED, "the cluster has no sibling to share with", *given)
                if users:
                    table = self._draft.table("projects", ROOT, origin=account.users[0][0])
                    table.update(shares=sum(self._shares(record)[0] for _, record in account.users), users=users)
                continue
            table = self._draft.table("projects", account.name, origin=account.head)
            table.update({"parent": account.parent.name} if account.parent.name != ROOT else {})
            # An empty list would let in the parent's users, or everybody.
            table.update(shares=self._shares(account.record)[0], users=users or [NOBODY])

    def _users(self) -> None:
        ledger, lines = self._ledger, dict[str, list[tuple[str, Setting, Record]]]()
        for account in self.tree.values():
            for head, record in account.users:
                lines.setdefault(head.value, []).append((account.name, head, record))
        for user, own in lines.items():
            said = [setting for _, _, record in own if (setting := record.get("defaultaccount"))]
            wanted = said[0].value.lower() if said else own[0][0]
            project, head, record = next((line for line in own if line[0] == wanted), own[0])
            for setting in said:
                ledger.carried(setting)
                if setting.value.lower() != project:
                    ledger.note(Fate.CHANGED, f"the default project of {user} is {project}; check [users]", setting)
            shares = self._shares(record)[0]
            for other, setting in (self._shares(line[2]) for line in own):
                if other != shares:
                    text = f"a user has the same shares in all projects, and {user} has {shares}, as in {project}"
                    ledger.note(Fate.CHANGED, text, setting or head)
            table = self._draft.table("users", user, origin=head)
            table.update({"project": project} | ({"shares": shares} if shares > 1 else {}))

    def _allowed_qos(self, record: Record, inherited: frozenset[str]) -> frozenset[str]:
        listed = self._ledger.take(record.get("qos"), lambda text: [values.name(w) for w in values.words(text.lower())])
        if listed is None:
            return inherited
        plain = {word for word in listed if word[0] not in "+-"}
        added, removed = ({word[1:] for word in listed if word[0] == sign} - {""} for sign in "+-")
        for name in sorted(plain | added):
            self._mentions.setdefault(name, record["qos"])
        return frozenset(((plain or inherited) if listed else set()) | added) - removed

    def _qos(self) -> None:
        self._mentions: dict[str, Setting] = {}
        allowed: dict[str, frozenset[str]] = {}
        users: dict[str, dict[str, None]] = {}
        for account in self.tree.values():
            inherited = allowed[account.parent.name] if account.parent else frozenset({"normal"})
            allowed[account.name] = self._allowed_qos(account.record, inherited)
            for head, record in account.users:
                for name in self._allowed_qos(record, allowed[account.name]):
                    users.setdefault(name, {})[head.value] = None
        everybody = self._draft.section("users").keys()
        for name, origin in (self._mentions | {name: head for name, (head, _) in self.qos.items()}).items():
            table = self._draft.table("qos", name, origin=origin)
            if users.get(name, {}).keys() != everybody:
                table["users"] = list(users.get(name, [NOBODY]))
                text = f"{name} is open to its users under any of their projects; see qos.{name}.users"
                self._ledger.note(Fate.CHANGED, text, origin if name in users else None)
            if name not in self.qos:
                text = f"the dump lacks the priority and limits of {name}; copy them from 'sacctmgr show qos'"
                self._ledger.note(Fate.CHANGED, text, origin)
            elif priority := self._priority(name) - self._priority(self.default_qos):
                table["priority"] = max(-(2**31), min(priority, 2**31))

    def _priority(self, qos: str) -> int:
        setting = self.qos[qos][1].get("priority") if qos in self.qos else None
        if not weight(self._settings, "priorityweightqos"):
            text = "it counts for nothing without PriorityWeightQOS; to use it, set the priority in [qos]"
            self._ledger.note(Fate.LEFT_OUT, text, setting)
            return 0
        text = f"it counts from that of {self.default_qos}, and is no factor of a sum; check the priority in [qos]"
        self._ledger.note(Fate.CHANGED, text, setting)
        return self._ledger.take(setting, values.number) or 0

    def guard(self, partitions: list[Partition], dump: str) -> None:
        """Keeps users without an account out, if Slurm did, and the queues' lists to accounts that exist."""
        enforced = flags(self._settings, "accountingstorageenforce")
        strict = bool(enforced & {"associations", "limits", "qos", "safe", "wckeys", "all", "1", "2"})
        projects = self._draft.section("projects")
        for partition in partitions:
            words = partition.table.pop("projects", [])
            setting = partition.record.get("denyaccounts" if words and words[0][0] == "~" else "allowaccounts")
            if unknown := [word for word in words if word != NOBODY and word.lstrip("~") not in projects]:
                text = f"the dump has no account {', '.join(unknown).replace('~', '')}; the queue's list leaves it out"
                self._ledger.note(Fate.CHANGED, text, setting)
            if any(self.tree[name].children for word in words if (name := word.lstrip("~")) in projects):
                text = "a project in a queue's list stands for those below it too; leave one out with ~NAME"
                self._ledger.note(Fate.CHANGED, text, setting)
            kept = [word for word in words if word not in unknown]
            if words and words[0][0] != "~":
                kept = kept or [NOBODY]
            elif strict:
                kept.insert(0, _SOME_PROJECT)
            partition.table.update({"projects": kept} if kept else {})
        if strict and partitions:
            self._ledger.carried(self._settings["accountingstorageenforce"])
        if not enforced & {"limits", "safe", "all", "2"}:
            text = "Slurm enforces no limit of this file without AccountingStorageEnforce=limits, and here all hold"
            self._ledger.remark(Fate.CHANGED, dump, f"{text}; delete the [limits], [budgets] and users that should not")
