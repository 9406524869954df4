"""Runs programs as `python -c` would, in forks of a process that has imported only torch.

That import is half of a short program's time. A fork still imports fused_act and all that torch
loads lazily, in the program's own order, and ends through the interpreter's normal exit.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import types
from pathlib import Path

_ROOT = Path(__file__).parents[2]
_starting = threading.Lock()


@functools.cache
def _server():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        process = subprocess.Popen([sys.executable, "-m", __name__], cwd=_ROOT, stdin=theirs)
    atexit.register(process.wait)
    atexit.register(ours.close)
    return ours


def run(program, cwd, environment):
    """As `subprocess.run` with captured text. Threads may call it at once."""
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile("w+")) for _ in range(3)]
        json.dump([program, str(cwd), dict(environment)], files[0])
        files[0].seek(0)
        ours, theirs = map(stack.enter_context, socket.socketpair())
        with _starting:
            socket.send_fds(_server(), [b"run"], [each.fileno() for each in (*files, theirs)])
        theirs.close()
        status = ours.recv(16)
        assert status, "the process that forks has ended"
        for file in files:
            file.seek(0)
        return subprocess.CompletedProcess(program, int(status), files[1].read(), files[2].read())


def _serve():
    """Returns only in a fork, with the descriptors of its request and its two outputs."""
    listener = socket.socket(fileno=0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(listener, 16, 4)[1]:
        if not os.fork():  # which waits for the program, so that the next one need not
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            *files, status = descriptors
            if not (child := os.fork()):
                os.close(status)
                os.dup2(os.open(os.devnull, os.O_RDONLY), listener.detach())
                return files
            os.write(status, b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)


def _main():
    sys.path[0] = ""
    importlib.import_module("torch")
    gc.freeze()
    request, *outputs = _serve()
    for number, descriptor in enumerate(outputs, 1):
        os.dup2(descriptor, number)
    with open(request) as file:
        program, cwd, environment = json.load(file)
    os.chdir(cwd)
    sys.path_importer_cache.clear()
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["-c"]
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    exec(compile(program, "<string>", "exec"), vars(main))


if __name__ == "__main__":
    _main()
