"""A job's input and output.

Every stream is addressed by byte offset, so a client can repeat any request after a failover and get no byte twice.
Output takes one of three ways. A job that names `files` writes them itself, and they are read as its user. Otherwise
the keeper reads its `pipes` into the `spool` on disk, which drops what passes its bounds. The output of `steps` waits
in a small window in memory, and a full window slows the step until its client has read on.
"""
