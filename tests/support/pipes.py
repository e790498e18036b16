import fcntl
import os
import signal
import sys
import termios

from tests.support.cluster import wait_until


def interrupt_write(process):
    """Stops and continues it inside a large write to its standard output, which the kernel then cuts short."""

    def unread():
        return int.from_bytes(fcntl.ioctl(process.stdout, termios.FIONREAD, bytes(4)), sys.byteorder)

    wait_until(lambda: unread() > fcntl.fcntl(process.stdout, fcntl.F_GETPIPE_SZ) // 2, "the pipe to fill")
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)
    process.send_signal(signal.SIGCONT)
