"""Which project a job counts against.

A user may type any name, so a name counts only where the config spells it out. Any other is a label for reports: in
limits and in fair share the job counts as if it had named none. A pattern names nothing, since a user could make up
names that match it.
"""

from itertools import chain

from hasched.model.config import Config
from hasched.model.events import SlimJob


def default_project(user: str, config: Config) -> str:
    return config.users[user].project if user in config.users else ""


class NamedProjects:
    def __init__(self, config: Config) -> None:
        self.config = config
        groups = config.groups.projects
        listed = chain(*groups.values(), *(limit.projects for limit in config.limits.values()))
        words = {word.removeprefix("~") for word in listed} - groups.keys()
        spelled = (word for word in words if set(word).isdisjoint("*?["))
        self.names = frozenset({*config.projects, *spelled, *(user.project for user in config.users.values())} - {""})

    def charged(self, project: str, user: str) -> str:
        return project if not project or project in self.names else default_project(user, self.config)

    def of(self, job: SlimJob) -> str:
        return self.charged(job.project, job.user) if job.loose_project else job.project
