"""The program in an executor's job. It imports nothing of hasched.

Its standard input holds the function, and the arguments of each element of its array. The result goes to standard
output, between marks, and what the function prints to standard error. A worker keeps only so much output, so a larger
result is offered through a named pipe. The client empties that with a step, and opens it once more when it has all.
"""

import base64
import os
import pickle
import signal
import sys
import tempfile
import traceback
import zlib

BEGIN, END = b"\n<hasched-result>", b"</hasched-result>\n"
OFFER = b"\n<hasched-offer>"
MAX_KEPT = 4 << 20
OFFER_SECONDS = 3600


def call() -> tuple[bytes, str]:
    paths, function, calls = pickle.loads(zlib.decompress(base64.b64decode(sys.stdin.buffer.read())))
    sys.path += [path for path in paths if path not in sys.path]
    import cloudpickle

    try:
        args, kwargs = pickle.loads(calls[int(os.environ["HASCHED_ARRAY_INDEX"]) if len(calls) > 1 else 0])
        return cloudpickle.dumps(pickle.loads(function)(*args, **kwargs)), ""
    except BaseException as error:
        sys.stderr.write(trace := traceback.format_exc())
        try:
            return cloudpickle.dumps(error), trace
        except Exception:
            return b"", trace


def main() -> int:
    channel = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    value, trace = call()
    with channel:
        if len(value) + len(trace) <= MAX_KEPT:
            channel.write(BEGIN + base64.b64encode(zlib.compress(pickle.dumps((value, trace), 4), 1)) + END)
            return 1 if trace else 0
        with tempfile.TemporaryDirectory() as folder:
            os.mkfifo(path := os.path.join(folder, "result"))
            channel.write(OFFER + base64.b64encode(os.fsencode(path)) + END)
            channel.flush()
            signal.signal(signal.SIGALRM, lambda *_: sys.exit("nobody has fetched the result"))
            signal.alarm(OFFER_SECONDS)
            with open(path, "wb") as pipe:
                signal.alarm(0)
                pickle.dump((value, trace), pipe, 4)
            signal.alarm(OFFER_SECONDS)
            open(path, "rb").close()
    return 1 if trace else 0


if __name__ == "__main__":
    sys.exit(main())
