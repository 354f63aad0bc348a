"""`oblivion app`: run the demo page, or write it out as a Space."""

import shutil
from pathlib import Path
from typing import Any

from huggingface_hub import SpaceCard, SpaceCardData

from ..base_errors import InputError, brief
from ..checkpoints.code import ROOT
from ..checkpoints.source import Source
from ..serving.serve import listening
from ..serving.terminal import load_generator
from ..utils.console import size
from ..utils.files import PathLike, link, new_folder, require_new
from .card import requirements

PACKAGES = ("", *(path.parent.name for path in ROOT.glob("*/__init__.py")))
SPACE_APP = """from pathlib import Path

import oblivion

oblivion.app({model}, host="0.0.0.0"{options})
"""
SPACE_BYTES = 990_000_000


def app(
    model: Any,
    *,
    host: str = "127.0.0.1",
    port: int = 7860,
    space: PathLike | None = None,
    gates: float | dict[str, float] | None = None,
    system: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
) -> Path | None:
    """Serve a chat page until interrupted. For a fusion, it shows the host's answer beside the fusion's.

    Args:
        model: A folder, Hub id or loaded model.
        host: The address to listen on.
        port: Its port.
        space: Do not serve, but write this new folder, which runs the page as a Gradio Space. A model on the Hub
            is fetched when the Space starts. A folder goes into it, if it fits in a Space's 1 GB.
        gates: Where the sliders start.
        system: A system message for each chat.
        device: By default, the GPUs if there are any.
        dtype: That in which the model runs.
    """
    try:
        import gradio

        from ..serving.page import MAX_UPLOAD, STYLE, build_page
    except ImportError as error:
        raise InputError(f"The page needs the `app` extra: {brief(error)}") from None
    source = Source(model, device=device, dtype=dtype).with_gates(gates)
    if space is not None:
        options = {"gates": gates, "system": system, "device": device, "dtype": dtype}
        return _write_space(source, require_new(space), gradio.__version__, options)
    with listening(host, port) as listener:
        port = listener.getsockname()[1]
    page = build_page(load_generator(source), source.credit, system)
    page.launch(css=STYLE, server_name=host, server_port=port, max_file_size=MAX_UPLOAD, share=False, footer_links=[])
    return None


def _write_space(source: Source, out: Path, gradio_version: str, options: dict[str, Any]) -> Path:
    if source.folder and source.weight_bytes() > SPACE_BYTES:
        raise InputError(
            f"A Space holds 1 GB, and {source.credit} has {size(source.weight_bytes())}. Run `oblivion publish`, and "
            "name the model by its Hub id."
        )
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
        given = "".join(f", {name}={x!r}" for name, x in options.items() if x is not None)
        (folder / "app.py").write_text(SPACE_APP.format(model=named, options=given), encoding="utf-8")
        (folder / "requirements.txt").write_text(
            "".join(f"{x}\n" for x in [*requirements(source.config), "psutil", "pydantic", "rich"])
        )
        SpaceCard(f"---\n{metadata.to_yaml()}\n---\n").save(folder / "README.md")
    return out
