"""A core with a stand-in for the log: it confirms decisions as the state machine would, on a clock that tests set."""

from msgspec.structs import replace

from hasched.core import Core
from hasched.model import arrays
from hasched.model.cluster import Facts, Gpu, Worker
from hasched.model.configfile import parse_config
from hasched.model.decisions import Capacity, Dispatch, Preempt, Resume
from hasched.model.events import ConfigChanged, JobChanged, JobEnded, SlimJob, WorkerChanged
from hasched.model.jobs import Needs, Warned
from hasched.model.levels import LEVEL

QUEUE = "[queues.normal]\ndefault = true"


def config_of(text):
    """Where a config has the queue `normal`, that is its default."""
    return parse_config(text if "default = true" in text else text.replace("[queues.normal]", QUEUE))


def gpus(count, mem_mb=8000, per_node=None, **fields):
    return tuple(Gpu(index, mem_mb=mem_mb, numa=index // (per_node or count), **fields) for index in range(count))


class Rig:
    def __init__(self, config="", hosts=0, cpus=4, core=None, **facts):
        self.core = core or Core(tracing=True)
        self.now, self.jobs, self.workers, self.next_id = 1000.0, {}, {}, 1
        self.configure(config)
        for _ in range(hosts):
            self.host(cpus=cpus, **facts)

    def push(self, *events):
        assert self.core.push(events) == []

    def configure(self, text):
        self.push(ConfigChanged(self.now, 1, config_of(text)))

    def host(self, name=None, cpus=4, mem_mb=16384, level=LEVEL, **facts):
        self.set_worker(Worker(name or f"w{len(self.workers) + 1}", Facts(cpus, mem_mb, level=level, **facts)))

    def set_worker(self, worker, **changes):
        worker = self.workers[worker] if isinstance(worker, str) else worker
        self.workers[worker.name] = replace(worker, **changes)
        self.push(WorkerChanged(self.now, self.workers[worker.name]))

    def submit(self, request=None, size=0, **fields):
        needs = {name: fields.pop(name) for name in Needs.__struct_fields__ if name in fields}
        if request:
            needs["requests"] = (request,) if isinstance(request, str) else tuple(request)
        job_id, self.next_id = self.next_id, self.next_id + 1 + size
        fields = {
            "user": "ann",
            "queue": "normal",
            "elements": ((job_id + 1, job_id + size),) if size else None,
        } | fields
        self.put(SlimJob(id=job_id, submitted=self.now, needs=Needs(**needs), **fields))
        return job_id

    def put(self, job, **changes):
        job = replace(self.jobs[job] if isinstance(job, int) else job, **changes)
        self.jobs[job.id] = job
        self.push(JobChanged(self.now, job))

    def end(self, *ids):
        for job_id in ids:
            del self.jobs[job_id]
            self.push(JobEnded(self.now, job_id, "done"))

    def requeue(self, job_id):
        self.put(job_id, state="pending", allocation=None, started=None, stopping=False, suspension="")

    def decide(self):
        """A round whose decisions stay tentative."""
        self.last = self.core.run_round(self.now)
        return self.last.decisions

    def of(self, kind):
        return [decision for decision in self.last.decisions if isinstance(decision, kind)]

    def round(self):
        """The ids that start."""
        for decision in self.decide():
            self.confirm(decision)
        return [dispatch.job for dispatch in self.of(Dispatch)]

    def confirm(self, decision):
        match decision:
            case Dispatch(job=job_id, attempt=attempt, allocation=allocation):
                job = self.jobs.get(job_id) or self._element(job_id)
                self.put(job, state="running", attempt=attempt, allocation=allocation, started=self.now)
            case Preempt(mode="requeue"):
                self.put(decision.job, stopping=True)
            case Preempt(mode="warn"):
                self.put(decision.job, warned=Warned(decision.by, self.now + decision.grace))
            case Preempt():
                self.put(decision.job, state="suspended", suspension="preempted", warned=None)
            case Resume():
                self.put(decision.job, state="running", suspension="")
            case Capacity():
                self.set_worker(decision.host, derived=decision.amounts)

    def _element(self, job_id):
        array = next(job for job in self.jobs.values() if job.elements and arrays.contains(job.elements, job_id))
        self.put(array, elements=arrays.without(array.elements, job_id))
        return replace(array, id=job_id, parent=array.id, elements=None)

    def start(self, *args, **fields):
        """Submits a job that must start at once."""
        job_id = self.submit(*args, **fields)
        assert job_id in self.round(), self.why(job_id)
        return job_id

    def pend(self, *args, **fields):
        """Submits a job that must not start, and returns its reason."""
        job_id = self.submit(*args, **fields)
        assert job_id not in self.round()
        return self.why(job_id)

    def why(self, job_id):
        return self.core.why(job_id, self.now).reason

    def shares(self, job_id):
        return self.jobs[job_id].allocation.shares

    def layout(self, job_id):
        return [(share.host, share.tasks) for share in self.shares(job_id)]

    def hosts(self, job_id):
        return [share.host for share in self.shares(job_id)]

    def gpus(self, job_id):
        return [use.index for share in self.shares(job_id) for use in share.gpus]
