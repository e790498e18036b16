"""What requests do, without HTTP.

A function here takes a `Caller` and a decoded request, reads the replica's state or commits a command to it, and
returns an answer of `hasched.model.api`. It refuses by raising `Invalid` or `Refused`. The `api` package has by then
checked the caller's role and taken the read barrier. Nothing here knows more of HTTP than status numbers, so all
of it also runs under a simulated network.
"""
