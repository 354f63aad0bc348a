"""Runs commands, servers and the scripts in tests/scripts in processes of their own."""

import gc
import importlib.util
import multiprocessing
import os
import re
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import urlopen

ROOT = Path(__file__).parents[1]
OBLIVION = ["-m", "oblivion.cli.main"]
SCRIPTS = Path(__file__).parent / "scripts"

# Importing these takes longer than most scripts do, so one process imports them and the scripts fork from it.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["transformers.trainer", "transformers.modeling_layers"])


def blocks(page, language):
    """The examples on a page of the manual."""
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.S | re.M)


def run(*command, cwd=None, **environment):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout


def handler_in(folder, **patches):
    spec = importlib.util.spec_from_file_location("handler", folder / "handler.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    vars(module).update(patches)
    return module.EndpointHandler(str(folder))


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


def _main(script, arguments, log, environment):
    os.environ.update({name: str(value) for name, value in environment.items()})
    gc.freeze()
    sys.argv = [script, *arguments]
    with Path(log).open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    runpy.run_path(script, run_name="__main__")


def start_script(name, *arguments, log=os.devnull, **environment):
    """The script as a running process, in this working directory."""
    process = FORKS.Process(target=_main, args=(str(SCRIPTS / name), list(map(str, arguments)), log, environment))
    process.start()
    return process


def run_script(name, *arguments, ranks=1, **environment):
    """What the script prints, on as many ranks as a launcher would start."""
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    places = [group | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(ranks)] if ranks > 1 else [{}]
    with tempfile.NamedTemporaryFile("r") as log:
        jobs = [start_script(name, *arguments, log=log.name, **place, **environment) for place in places]
        try:
            while (running := [job.sentinel for job in jobs if job.is_alive()]) and not any(x.exitcode for x in jobs):
                if not wait(running, timeout=600):
                    break
            said = log.read()
            assert [job.exitcode for job in jobs] == [0] * ranks, said[-8000:]
        finally:
            for job in jobs:
                job.kill()
    return said
