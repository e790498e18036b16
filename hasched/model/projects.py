"""Which project a job counts against.

A user may type any name, so a name counts only where the config spells it out. Any other is a label for reports: in
limits and in fair share the job counts as if it had named none. A pattern names nothing, since a user could make up
names that match it.

Projects form a tree, and a list that takes one in takes in all below it.
"""

from itertools import chain

from hasched.model.config import Config
from hasched.model.events import SlimJob
from hasched.model.lists import takes_in


def default_project(user: str, config: Config) -> str:
    return config.users[user].project if user in config.users else ""


def lineage(project: str, config: Config) -> tuple[str, ...]:
    """The project, then those above it."""
    names = [project]
    while names[-1] in config.projects and (parent := config.projects[names[-1]].parent):
        names.append(parent)
    return tuple(names)


def takes_in_project(names: tuple[str, ...], config: Config, project: str) -> bool:
    return not names or bool(takes_in(names, config.groups.projects, lineage(project, config)))


def users_of(project: str, config: Config) -> tuple[str, ...]:
    """Who may charge jobs to it. One that lists nobody is not open to all, or anybody could spend its parent's part."""
    known = (config.projects[name] for name in lineage(project, config) if name in config.projects)
    return next((each.users for each in known if each.users), ())


class NamedProjects:
    def __init__(self, config: Config) -> None:
        self.config = config
        groups = config.groups.projects
        tables = config.limits.values(), config.budgets.values(), config.queues.values()
        listed = chain(*groups.values(), *(each.projects for table in tables for each in table))
        words = {word.removeprefix("~") for word in listed} - groups.keys()
        spelled = (word for word in words if set(word).isdisjoint("*?["))
        self.names = frozenset({*config.projects, *spelled, *(user.project for user in config.users.values())} - {""})

    def charged(self, project: str, user: str) -> str:
        return project if not project or project in self.names else default_project(user, self.config)

    def of(self, job: SlimJob) -> str:
        return self.charged(job.project, job.user) if job.loose_project else job.project
