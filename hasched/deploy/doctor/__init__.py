"""Looks for what goes wrong in a first deployment. It changes nothing.

`host` looks at this machine, `nodes` at each controller's and worker's folder on it, and `cluster` at what a client is
told. Each check yields findings, and all run side by side under one time limit, since a file server, a name server or a
GPU's driver may be the very thing that hangs.
"""
