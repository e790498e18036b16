"""A real keeper with no agent, and assignments to give it."""

import asyncio
import contextlib
import hashlib
import itertools
import json
import os
import signal

import psutil
from msgspec.structs import replace

from hasched.model.jobs import Share
from hasched.model.launch import Assignment, Output, Peer, ReadOutput, ReadStep, StartStep, StepSpec, StepState
from hasched.node.datadir import running_pid
from hasched.worker.keeper.protocol import PID_FILE, Assign, Ended, KeeperSettings, Obey
from hasched.worker.keeper_link import KeeperGone, SocketLink
from tests.support.cluster import is_alive

PATIENCE = 60
_ids = itertools.count(1)


def assignment(*command, job=None, tasks=1, share=None, **fields):
    share = share or Share("w1", tasks, tasks)
    fields = {"user": "ada", "journal": "j", "epoch": 1, "attempt": 1} | fields
    fields.setdefault("peers", (Peer("w1", share.tasks, share.cpus),))
    return Assignment(job=job or next(_ids), command=command or ("true",), share=share, **fields)


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not (value := condition()):
            await asyncio.sleep(0.01)
    return value


class Bench:
    def __init__(self, folder, **settings):
        folder.mkdir(exist_ok=True)
        self.folder = folder
        self.settings = KeeperSettings(**{"name": "w1", "run_as": "self", "cgroup": "off"} | settings)
        self.ended = {}
        self.news = []
        self._listening = None
        self._pids = set()

    async def __aenter__(self):
        await self.connect()
        return self

    async def __aexit__(self, *_):
        self.disconnect()
        for pid in self._pids:
            if is_alive(pid):
                os.kill(pid, signal.SIGTERM)
                await until(lambda pid=pid: not is_alive(pid))

    async def connect(self, **settings):
        self.disconnect()
        self.settings = replace(self.settings, **settings)
        self.link = SocketLink(self.folder, self.settings)
        self.hello = await self.link.connect()
        self._pids.add(self.hello.pid)
        self.ended |= {held.key: held for held in self.hello.held if held.exit}
        self.link.send(Obey(1, 1))
        self._listening = asyncio.create_task(self._listen(self.link))
        return self.hello

    def disconnect(self):
        if self._listening:
            self._listening.cancel()
            self.link.close()

    async def kill_keeper(self, number=signal.SIGKILL):
        os.kill(self.hello.pid, number)
        await until(lambda: running_pid(self.folder, PID_FILE) is None)

    def starters(self):
        """With the keeper's other children that have not exec'd."""
        keeper, found = psutil.Process(self.hello.pid), []
        for child in keeper.children():
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [child] if child.cmdline() == keeper.cmdline() else []
        return found

    async def _listen(self, link):
        with contextlib.suppress(KeeperGone):
            while True:
                self.news.append(news := await link.receive())
                if isinstance(news, Ended):
                    self.ended |= {held.key: held for held in news.held}

    def start(self, *command, env=None, script=None, **fields):
        texts = {"env": None if env is None else json.dumps(env), "script": script}
        hashes = {kind: hashlib.sha256(text.encode()).hexdigest() for kind, text in texts.items() if text is not None}
        job = assignment(*command, journal=self.hello.journal, **hashes, **fields)
        self.link.send(Assign((job,), {name: texts[kind] for kind, name in hashes.items()}))
        return job

    def shell(self, text, **fields):
        return self.start("bash", "-c", text, **fields)

    def steer(self, job, **wanted):
        self.link.send(Assign((replace(job, wanted=replace(job.wanted, **wanted)),)))

    async def exit(self, job):
        return (await until(lambda: self.ended.get(job.key))).exit

    async def read(self, job, **fields):
        return await self.link.call(ReadOutput(job=job.job, attempt=job.attempt, named=job, **fields))

    async def output(self, job, stream="stdout", offset=0, **fields):
        """All of it, once the attempt has ended."""
        data = b""
        async with asyncio.timeout(PATIENCE):
            while True:
                reply = await self.read(job, stream=stream, offset=offset, wait=5, **fields)
                assert isinstance(reply, Output), reply
                data, offset = data + reply.data, reply.offset + len(reply.data)
                if reply.ended:
                    return data

    async def lines(self, job, count=1):
        """The first lines of an attempt that may still run."""
        data = b""
        async with asyncio.timeout(PATIENCE):
            while data.count(b"\n") < count:
                reply = await self.read(job, offset=len(data), wait=5)
                data += reply.data
                assert data.count(b"\n") >= count or not reply.ended, (data, await self.output(job, "stderr"))
        return data.decode().splitlines()[:count]

    async def pids(self, job, count=1):
        return [int(line) for line in await self.lines(job, count)]

    async def variables(self, job):
        """Of a job whose command is `env -0`."""
        return dict(item.split("=", 1) for item in os.fsdecode(await self.output(job)).split("\0") if item)

    async def ask(self, kind, job, step, **fields):
        return await self.link.call(kind(job=job.job, attempt=job.attempt, step=step, **fields))

    async def start_step(self, job, step, *command, **fields):
        reply = await self.ask(StartStep, job, step, spec=StepSpec(command, **fields))
        assert isinstance(reply, StepState), reply

    async def step_output(self, job, step, upto=None):
        """Standard output, standard error and the last answer: at the step's end, or once it has printed `upto`."""
        stdout = stderr = b""
        start = (await self.ask(ReadStep, job, step, wait=5)).stdout_offset
        async with asyncio.timeout(PATIENCE):
            while True:
                reply = await self.ask(ReadStep, job, step, stdout=start + len(stdout), stderr=len(stderr), wait=5)
                stdout, stderr = stdout + reply.stdout, stderr + reply.stderr
                if reply.ended or (upto and upto in stdout):
                    return stdout, stderr, reply
