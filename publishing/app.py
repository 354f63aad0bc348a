"""`oblivion app`: run the demo page, or write it out as a Space."""

import shutil
from pathlib import Path

from huggingface_hub import SpaceCard, SpaceCardData

from ..base_errors import InputError, brief
from ..checkpoints.code import ROOT
from ..checkpoints.source import Source
from ..serving.serve import listening
from ..serving.terminal import load_generator
from ..utils.files import PathLike, link, new_folder, require_new
from .card import requirements

PACKAGES = ("", *(path.parent.name for path in ROOT.glob("*/__init__.py")))
SPACE_APP = """from pathlib import Path

import oblivion

oblivion.app({model}, host="0.0.0.0")
"""


def app(model: PathLike, *, host: str = "127.0.0.1", port: int = 7860, space: PathLike | None = None) -> Path | None:
    """Serve a chat page until interrupted. For a fusion, it shows the host's answer beside the fusion's.

    Args:
        model: A folder or Hub id.
        host: The address to listen on.
        port: Its port.
        space: Do not serve, but write this new folder, which runs the page as a Gradio Space. A model that is a
            folder goes into it, and one on the Hub is fetched when the Space starts.
    """
    try:
        import gradio

        from ..serving.page import MAX_UPLOAD, build_page
    except ImportError as error:
        raise InputError(f"The page needs the `app` extra: {brief(error)}") from None
    source = Source(model)
    if space is not None:
        return _write_space(source, require_new(space), gradio.__version__)
    with listening(host, port) as listener:
        port = listener.getsockname()[1]
    page = build_page(load_generator(source), source.credit)
    page.launch(server_name=host, server_port=port, max_file_size=MAX_UPLOAD, share=False, footer_links=[])
    return None


def _write_space(source: Source, out: Path, gradio_version: str) -> Path:
    metadata = SpaceCardData(
        title=source.credit, sdk="gradio", sdk_version=gradio_version, python_version="3.11", app_file="app.py"
    )
    files = (
        [path for path in source.folder.iterdir() if path.is_file() and path.name[0] != "."] if source.folder else []
    )
    with new_folder(out) as folder:
        for package in PACKAGES:  # a Space cannot install Oblivion by name
            (folder / "oblivion" / package).mkdir()
            for path in (ROOT / package).glob("*.py"):
                shutil.copyfile(path, folder / "oblivion" / package / path.name)
        for path in files:
            (folder / "model").mkdir(exist_ok=True)
            (link if path.suffix == ".safetensors" else shutil.copyfile)(path.resolve(), folder / "model" / path.name)
        named = 'Path(__file__).with_name("model")' if source.folder else repr(source.name)
        (folder / "app.py").write_text(SPACE_APP.format(model=named), encoding="utf-8")
        (folder / "requirements.txt").write_text("".join(f"{x}\n" for x in [*requirements(source.config), "rich"]))
        SpaceCard(f"---\n{metadata.to_yaml()}\n---\n").save(folder / "README.md")
    return out
