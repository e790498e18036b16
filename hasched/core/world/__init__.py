"""What the scheduler knows between rounds.

`ingest` checks each event and applies it to the `World`. The facts are kept by `Hosts`, `Runs`, the `Backlog` of
waiting jobs and the `Calendar` of reservations, each the only writer of its own tables. The `Ledger` is derived from
them: the free room, the limits' counters, and the `Verdicts` that save a round from asking again. A `snapshot` saves
the facts alone, and loading derives the rest.
"""
