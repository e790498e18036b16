"""The PMI server, which lets the tasks of a step find each other and become one MPI job.

It is a process of the job's own user, one for each step on each host, and exists only once a task has called for it.
So the keeper never reads what a task says, and loads no library that a user chose. `server` is that process. It speaks
PMI-1 and PMI-2 itself (`wire` has the syntax, `exchange` the meaning), and leaves PMIx to OpenPMIx (`pmix`). With the
keeper it exchanges `messages`, from which `attendance` tells when ranks would wait for good.
"""
