"""The entry point of the `oblivion` command: it lists the subcommands, and reports their errors.

Each subcommand calls the Python function of the same name, such as `oblivion.fuse`. The package imports that function
on first use, so `--help` does not wait for PyTorch.
"""

import os
import sys
from pathlib import Path

import typer

from ..base_errors import InputError, summarize_error
from . import building, publishing, running, training

HELP = """Fuse language models into one Transformers model.

The host is the model that you start from, and a donor is a model that you
add to it. In a vote, the whole donor predicts each token too, and the two
predictions are mixed. In a cut, a range of the donor's layers runs inside
the host. The result is called a fusion. Begin with `oblivion fuse --help`.
"""

app = typer.Typer(help=HELP, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

app.command("scan", rich_help_panel="Build")(building.scan)
app.command("fuse", rich_help_panel="Build")(building.fuse)
app.command("attach", rich_help_panel="Build")(building.attach)
app.command("adopt", rich_help_panel="Build")(building.adopt)
app.command("inspect", rich_help_panel="Build")(building.inspect)
app.command("upgrade", rich_help_panel="Build")(building.upgrade)

app.command("train", rich_help_panel="Train and evaluate")(training.train)
app.command("distill", rich_help_panel="Train and evaluate")(training.distill)
app.command("eval", rich_help_panel="Train and evaluate")(training.evaluate)
app.command("place", rich_help_panel="Train and evaluate")(training.place)

app.command("generate", rich_help_panel="Run")(running.generate)
app.command("chat", rich_help_panel="Run")(running.chat)
app.command("serve", rich_help_panel="Run")(running.serve)
app.command("app", rich_help_panel="Run")(running.chat_page)

app.command("extract", rich_help_panel="Share")(building.extract)
app.command("card", rich_help_panel="Share")(publishing.card)
app.command("publish", rich_help_panel="Share")(publishing.publish)


def main() -> None:
    """Run a command. Bad input and errors of the file system are reported in one line, without a traceback."""
    # Transformers' load reports and advice on optional kernels would bury our own messages.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("DATASETS_VERBOSITY", "critical")
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        # This puts PyTorch's large tensors on huge pages. Otherwise page faults take a quarter of a step on the CPU.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    try:
        app()
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
    except OSError as error:
        print(f"Error: {summarize_error(error)}", file=sys.stderr)
        sys.exit(1)


if __name__ == "__main__":
    main()
