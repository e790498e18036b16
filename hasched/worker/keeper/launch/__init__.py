"""From an assignment to what a process is started with, and what is left to clear when it has ended.

A `KeeperHost` has what all attempts share: the `workspace` of scripts and scratch folders, the `tmpdirs`, and the
operator's `hooks`. For each attempt a `JobLauncher` makes one plan for each task or step: the command, the
`environment` (with the variables of `flavors`, `mpi` and `gpus`), and the folder and files that `JobFiles` chooses.

Nothing here touches a path that a user chose. Only a child that has become that user enters the folder or opens a
file, so the kernel checks the rights, and a file server that hangs holds up that one job.
"""
