"""A root worker where the kernel's keyrings are out of reach."""

import errno
import os

import pytest

from hasched.worker.keeper.process import keyring


def refuse_with(monkeypatch, number):
    def call(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(keyring, "call", call)
    monkeypatch.setattr(os, "geteuid", lambda: 0)


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.EPERM, errno.EACCES], ids=["podman", "docker", "gvisor"])
def test_jobs_do_without_a_keyring_in_a_container_that_forbids_them(monkeypatch, number):
    refuse_with(monkeypatch, number)
    assert keyring.new_keyring() is None


def test_jobs_never_share_the_workers_keyring_because_its_quota_is_spent(monkeypatch):
    refuse_with(monkeypatch, errno.EDQUOT)
    with pytest.raises(OSError, match="quota"):
        keyring.new_keyring()
