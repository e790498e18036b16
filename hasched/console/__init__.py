"""What any command needs of its terminal, for the `hasched` command and the Slurm and LSF commands alike.

`errors` wraps a whole command, and turns its errors into one line and an exit code. `terminal` runs blocking network
calls in threads, so that the main thread always answers signals. `attach` uses it to join the terminal to a job.
"""
