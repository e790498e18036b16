"""The `hasched` command.

`main` has the table of commands, and imports only the module of the one that is called. A command is a function from
its words to an exit code. It reads them with `parsing`, calls the API through `hasched.client.routes`, and prints with
`output` and `views`, or prints the answer as it came under `--json`. It raises its errors, and never prints them.
"""
