"""The hold that a recovery puts on a job until the workers have said what they ran. See `recovery.py`.

Its reason is all that marks it. So a person's hold or release, which replaces the reason, takes the job out of the
recovery's hands.
"""

from hasched.model.jobs import Job

AWAITING = "it may have started in log entries that were lost, and is released once the workers have said what ran"


def is_awaiting(job: Job) -> bool:
    return job.reason == AWAITING and (job.array.held if job.array else job.state == "held")
