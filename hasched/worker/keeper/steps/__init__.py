"""The numbered steps of an attempt: those of `srun`. `hasched.model.steps` has the protocol.

The `roster` answers for one attempt on one host. On the job's first host it has the `table`, which shares out the
allocation and remembers how steps ended. On any host it has the `part` of each step that runs there: its tasks, whose
processes are told apart by their `marks` and measured by `meters`, and the `services` that they can call on.
"""
