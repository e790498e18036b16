"""Runs in the guest, as root, and does what the tests ask over a virtio port: a line of JSON in, a line out."""

import base64
import contextlib
import json
import os
import socket
import subprocess
import tempfile
import threading
import time
import traceback

PORT = "/dev/virtio-ports/tests"
PATH = "/opt/hasched/bin:/usr/sbin:/usr/bin"


def run(script, user, data):
    # Files, because a process that the script leaves behind would keep a pipe open.
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        become = ["setpriv", "--reuid", user, "--regid", user, "--init-groups"]
        home = os.path.expanduser(f"~{user}")
        done = subprocess.run(
            ["choom", "-n", "0", "--", *become, "bash", "-c", script],
            input=base64.b64decode(data),
            stdout=out,
            stderr=err,
            cwd=home,
            env={"PATH": PATH, "HOME": home, "USER": user, "LANG": "C.UTF-8"},
            start_new_session=True,
        )
        out.seek(0)
        err.seek(0)
        return [done.returncode, out.read().decode(errors="replace"), err.read().decode(errors="replace")]


def ready():
    with socket.socket(socket.AF_UNIX) as agent, contextlib.suppress(OSError):
        agent.connect("/run/hasched/socket")
        agent.sendall(b"GET /readyz HTTP/1.0\r\n\r\n")
        return b" 200 " in agent.recv(64)
    return False


def boot_id():
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


def answer(line, port, lock):
    number, name, *arguments = json.loads(line)
    try:
        reply = [number, {"run": run, "ready": ready, "boot_id": boot_id}[name](*arguments), ""]
    except Exception:
        reply = [number, None, traceback.format_exc()]
    data = f"\n{json.dumps(reply)}\n".encode()
    with lock:
        while data:
            data = data[os.write(port, data) :]


def main():
    while not os.path.exists(PORT):
        time.sleep(0.2)
    port, lock = os.open(PORT, os.O_RDWR), threading.Lock()
    with open(port, "rb", buffering=1 << 16) as lines:
        while True:
            if not (line := lines.readline()):
                time.sleep(0.2)  # No test is connected.
            elif line.strip():
                threading.Thread(target=answer, args=(line, port, lock)).start()


if __name__ == "__main__":
    main()
