"""The Slurm and LSF commands, as translators onto the client.

A command reads its line by a table of options (`line`), calls the API, and prints the answer in the other scheduler's
words and columns (`words`, `columns`). The ones that submit share `submitting`, and the ones that list jobs `listing`.
Workflow tools parse what these print, so states and reasons come from the API's codes, never from its sentences, which
may quote what a user wrote.
"""
