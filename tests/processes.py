"""Runs the scripts in tests/scripts in processes of their own."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import urlopen

ROOT = Path(__file__).parents[1]
OBLIVION = ["-m", "oblivion.cli.main"]
SCRIPTS = Path(__file__).parent / "scripts"


def run(*command, cwd=None, **environment):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def listening(*command, port, cwd=None, **environment):
    """Start a server, and yield its address once it answers."""
    address, line = f"http://127.0.0.1:{port}", [sys.executable, *map(str, command)]
    with subprocess.Popen(line, cwd=cwd, env=os.environ | environment, start_new_session=True) as server:
        try:
            while not _answers(address):
                assert server.poll() is None
                time.sleep(0.2)
            yield address
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def _answers(address):
    try:
        urlopen(address, timeout=120).close()
    except HTTPError:
        pass
    except OSError:
        return False
    return True


def run_script(name, *arguments, ranks=1, **options):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", ranks, "--local-addr", "127.0.0.1", "--standalone"]
    return run(sys.executable, *(launcher if ranks > 1 else []), SCRIPTS / name, *arguments, **options)
