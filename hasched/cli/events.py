"""`events`: the cluster's server-sent events, one a line."""

import json
import time

from hasched.cli import views
from hasched.cli.output import warn
from hasched.cli.parsing import Parser, names, nonempty
from hasched.client.answers import ConfigEvent, JobEvent, WorkerEvent
from hasched.client.events import StreamEvent, follow
from hasched.client.transport import Transport
from hasched.model.text import printable


def main(argv: list[str]) -> int:
    parser = Parser(
        "events",
        "Follow changes to jobs, workers and the config, across failovers, until Ctrl-C.",
        "hasched events --kinds job --user ada\nhasched events --json | jq .",
        json=True,
    )
    parser.add_argument("--kinds", type=names, help="some of job, worker and config")
    parser.add_argument("-u", "--user", type=nonempty, help="only this user's jobs")
    parser.add_argument("--after", default="", metavar="POSITION", help="go on from the position of an earlier event")
    args = parser.parse_args(argv)
    with Transport() as transport:
        transport.on_outage = lambda reason: warn(f"{reason}; still trying")
        for event in follow(transport, {"kinds": args.kinds, "user": args.user}, args.after):
            if args.json:
                print(json.dumps({"event": event.kind, "position": event.position, **event.data}), flush=True)
            else:
                print(printable(f"{views.moment(time.time())}  {_words(event)}"), flush=True)
    return 0


def _words(event: StreamEvent) -> str:
    match event.kind:
        case "start":
            return f"following from {event.position}"
        case "reset":
            return "some events were missed: the leader no longer has them"
        case "job":
            job: JobEvent = event.data
            label = f"{job['parent']}_{job['index']}" if job["parent"] else job["id"]
            detail = views.counts(job["counts"]) if job["counts"] else views.ending(job)
            return f"job {label} ({job['name']}, {job['user']}) {job['state']}" + (detail and f": {detail}")
        case "worker":
            worker: WorkerEvent = event.data
            return f"worker {worker['name']} {worker['state']}" + (worker["drain"] and f", draining: {worker['drain']}")
        case "config":
            config: ConfigEvent = event.data
            return f"config version {config['version']}"
    return event.kind
