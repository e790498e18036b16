"""Sends the letters of `hasched.state.letters` through the config's SMTP server.

`mailer` runs the rest while this controller leads and a server is set: `reminders` has the log write the letters
about time limits, and `outbox` sends all letters, with `output`, `wording` and `smtp`.
"""
