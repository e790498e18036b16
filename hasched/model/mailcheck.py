"""The checks of the config's `[mail]`. No refusal repeats a value, which might be the password."""

import re

from hasched.model.config import Mail
from hasched.model.hostnames import is_loopback
from hasched.model.mailtypes import ADDRESS, DOMAIN
from hasched.model.tomlfile import refuse

_SENDER = rf"(?=.*@)(?:{ADDRESS}|[A-Za-z0-9 _-]{{1,100}} <{ADDRESS}>)"
_SERVER = r"[A-Za-z0-9_.-]{1,253}|[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*"


def check_mail(mail: Mail) -> None:
    if mail == Mail():
        return
    logs_in = bool(mail.password or mail.password_file)
    rules = (
        (
            "server",
            re.fullmatch(_SERVER, mail.server),
            'give a host alone, as in "smtp.example.org"; port is a key too',
        ),
        ("sender", not mail.sender or re.fullmatch(_SENDER, mail.sender), 'write "a@b.org" or "Cluster <a@b.org>"'),
        ("domain", not mail.domain or re.fullmatch(DOMAIN, mail.domain), 'write it like "example.org"'),
        (
            "only_domains",
            all(re.fullmatch(DOMAIN, each) for each in mail.only_domains),
            'write each like "example.org"',
        ),
        ("password", not (mail.password and mail.password_file), "password_file is given too; remove one"),
        ("user", bool(mail.user) == logs_in, "a login needs both a user, and a password or a password_file"),
        (
            "security",
            not logs_in or mail.security != "none" or is_loopback(mail.server),
            '"none" would send the password unencrypted',
        ),
        ("password_file", mail.password_file[:1] in ("", "/"), "must be an absolute path"),
        ("ca", mail.ca[:1] in ("", "/"), "must be an absolute path"),
        ("timeout", mail.timeout > 0, "must be above 0"),
    )
    for key, holds, problem in rules:
        if not holds:
            raise refuse(("mail", key), problem)
