"""The account check of the real libpam, under a config folder of the test's own."""

import ctypes
from pathlib import Path

import pytest


class _Message(ctypes.Structure):
    _fields_ = [("style", ctypes.c_int), ("text", ctypes.c_char_p)]


_Messages = ctypes.POINTER(ctypes.POINTER(_Message))
_Talk = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, _Messages, ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p)


class _Conversation(ctypes.Structure):
    _fields_ = [("talk", _Talk), ("data", ctypes.c_void_p)]


def may_log_in(folder: Path, lines: str, user: str):
    """Whether PAM lets the user in, and what it shows them."""
    try:
        pam = ctypes.CDLL("libpam.so.0")
        start = pam.pam_start_confdir
    except (OSError, AttributeError):
        pytest.skip("needs libpam 1.4 or later")
    shown = []

    def talk(count, messages, answers, _):
        shown.extend(messages[at].contents.text.decode() for at in range(count))
        answers[0] = None
        return 0

    (folder / "login-test").write_text(lines + "\n")
    conversation, handle = _Conversation(_Talk(talk), None), ctypes.c_void_p()
    assert start(b"login-test", user.encode(), ctypes.byref(conversation), bytes(folder), ctypes.byref(handle)) == 0
    result = pam.pam_acct_mgmt(handle, 0)
    pam.pam_end(handle, result)
    return result == 0, " ".join(shown)
