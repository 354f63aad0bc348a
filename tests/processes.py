"""Runs the scripts in tests/scripts in processes of their own."""

import os
import subprocess
import sys
from pathlib import Path

SCRIPTS = Path(__file__).parent / "scripts"


def run(*command, cwd=None, **environment):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout


def run_script(name, *arguments, ranks=1, **options):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", ranks, "--local-addr", "127.0.0.1", "--standalone"]
    return run(sys.executable, *(launcher if ranks > 1 else []), SCRIPTS / name, *arguments, **options)
