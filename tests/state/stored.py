"""A state machine with a snapshot and a history beside it, as a controller has them."""

from hasched.persistence.history import History
from hasched.persistence.snapshots import Snapshots
from hasched.state import Changes, State
from tests.state.harness import Machine


class Stored(Machine):
    def __init__(self, path, **config):
        super().__init__(**config)
        Snapshots.bootstrap(path, "cluster", State(), 0, 0)
        self.path, self.snapshots = path, Snapshots(path, "cluster")
        self.snapshots.load()
        self.history = History(self.snapshots)
        self.listeners.append(self.history.note)

    def save(self):
        self.snapshots.write(self.unsaved, len(self.log), 1)
        self.unsaved = Changes()

    def close(self):
        self.snapshots.close()
