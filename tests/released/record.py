"""Has an earlier commit write the files that test_released.py opens.

    python tests/released/record.py COMMIT [PART...]

The commit is exported with `git archive`, and writers.py runs against that copy and its test helpers. So nothing in the
working tree has a hand in the files. They go to the folder beside this script that is named after the commit, and
`git status` then shows whether they are the ones that are checked in. writers.py lists each commit's parts.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent


def main(commit, *parts):
    with tempfile.TemporaryDirectory() as scratch:
        package = Path(scratch) / "oblivion"
        package.mkdir()
        archive = subprocess.check_output(["git", "archive", commit], cwd=HERE.parents[1])
        subprocess.run(["tar", "-x"], input=archive, cwd=package, check=True)

        folder = HERE / commit
        folder.mkdir(exist_ok=True)
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([scratch, str(package / "tests")])}
        command = [sys.executable, HERE / "writers.py", package, commit, *parts]
        subprocess.run(command, cwd=folder, env=environment, check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
