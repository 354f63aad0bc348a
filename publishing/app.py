"""`oblivion app`: run the demo page, or write a folder that runs it as a Hugging Face Space.

The page itself is in serving/page.py. For a fusion, a host model joined by donor models, it has a slider for each
gate: the number that scales what one donor does.
"""

import shutil
from collections.abc import Mapping
from pathlib import Path

from huggingface_hub import SpaceCard, SpaceCardData
from transformers import PreTrainedModel

from ..base_errors import InputError, summarize_error
from ..checkpoints.code import ROOT
from ..checkpoints.quantizing import PACKAGE_FOR_RUNNING
from ..checkpoints.source import Source
from ..serving.requests import MAX_MEDIA_BYTES
from ..serving.sampling import Gates
from ..serving.serve import open_listener
from ..serving.terminal import load_generator
from ..utils.console import format_bytes
from ..utils.files import PathLike, link_or_copy, new_folder, require_new
from .card import requirements

SPACE_APP = """from pathlib import Path

import oblivion

oblivion.app({model}, host="0.0.0.0"{options})
"""
MAX_SPACE_WEIGHT_BYTES = 990_000_000  # a Space holds 1 GB, and the code needs some of that
PACKAGE_REQUIREMENTS = ["psutil", "pydantic", "rich"]  # what the package needs beyond what the model does


def app(
    model: PathLike | PreTrainedModel,
    *,
    host: str = "127.0.0.1",
    port: int = 7860,
    space: PathLike | None = None,
    with_weights: bool = False,
    gates: Gates | None = None,
    system: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    quantize: str | None = None,
) -> Path | None:
    """Serve a chat page until interrupted. For a fusion, it shows the host's answer beside the fusion's.

    Args:
        model: A folder, Hub id or loaded model.
        host: The address to listen on.
        port: The port to listen on.
        space: Do not serve, but write this new folder, which runs the page as a Gradio Space. A model on the Hub
            is fetched when the Space starts.
        with_weights: Put a local model into the Space, where every visitor can download it. It must fit in 1 GB.
        gates: The values at which the gates' sliders start.
        system: A system message for each chat.
        device: Where the model runs. By default, the GPUs if there are any.
        dtype: The dtype in which the model runs.
        quantize: "8bit" or "4bit", to hold the weights in less memory.
    """
    try:
        import gradio

        from ..serving.page import STYLE, build_page
    except ImportError as error:
        raise InputError(f"The page needs the `app` extra: {summarize_error(error)}") from None
    source = Source(model, device=device, dtype=dtype, quantize=quantize).with_gates(gates)
    if with_weights and (space is None or source.revision):
        raise InputError("--with-weights is for --space with a local model. A Space fetches a Hub model as it starts.")
    if space is not None:
        if not source.revision and not with_weights:
            raise InputError(
                f"A Space cannot reach {source.credit}, which is on this machine. Run `oblivion publish` and name the "
                "model by its Hub id, or pass --with-weights to put it in the Space, where visitors can download it."
            )
        options = {"gates": gates, "system": system, "device": device, "dtype": dtype, "quantize": quantize}
        return _write_space(source, require_new(space), gradio.__version__, options)

    # Find out that the port is taken before the model loads. This also turns port 0 into a free one.
    with open_listener(host, port) as listener:
        port = listener.getsockname()[1]
    page = build_page(load_generator(source), source.credit, system)
    page.launch(
        css=STYLE, server_name=host, server_port=port, max_file_size=MAX_MEDIA_BYTES, share=False, footer_links=[]
    )
    return None


def _write_space(source: Source, out: Path, gradio_version: str, options: Mapping[str, object]) -> Path:
    """Write the Space's folder. Its app.py calls `app` with those of the `options` that are not None."""
    local_folder = None if source.revision else source.folder  # an adapter from the Hub has a temporary one
    if local_folder and source.weight_bytes() > MAX_SPACE_WEIGHT_BYTES:
        raise InputError(
            f"A Space holds 1 GB, and {source.credit} has {format_bytes(source.weight_bytes())}. "
            "Run `oblivion publish`, and name the model by its Hub id."
        )
    metadata = SpaceCardData(
        title=source.credit, sdk="gradio", sdk_version=gradio_version, python_version="3.11", app_file="app.py"
    )
    arguments = "".join(f", {name}={value!r}" for name, value in options.items() if value is not None)
    packages = [*requirements(source.config), *PACKAGE_REQUIREMENTS]
    if source.quantize:
        packages.append(PACKAGE_FOR_RUNNING[source.quantize])
    with new_folder(out) as space:
        _copy_package(space / "oblivion")
        if local_folder:
            _copy_model(local_folder, space / "model")
            model_expression = 'Path(__file__).with_name("model")'
        else:
            model_expression = repr(source.location)
        (space / "app.py").write_text(SPACE_APP.format(model=model_expression, options=arguments), encoding="utf-8")
        (space / "requirements.txt").write_text("".join(f"{package}\n" for package in packages))
        SpaceCard(f"---\n{metadata.to_yaml()}\n---\n").save(space / "README.md")
    return out


def _copy_package(destination: Path) -> None:
    """Copy Oblivion's source, because a Space cannot install it by name."""
    subpackages = [path.parent.name for path in ROOT.glob("*/__init__.py")]
    for package in ["", *subpackages]:
        (destination / package).mkdir()
        for path in (ROOT / package).glob("*.py"):
            shutil.copyfile(path, destination / package / path.name)


def _copy_model(folder: Path, destination: Path) -> None:
    """Copy the visible files at the top of the model's folder. The weights are linked, to save room."""
    destination.mkdir()
    for path in folder.iterdir():
        if not path.is_file() or path.name.startswith("."):
            continue
        if path.suffix == ".safetensors":
            link_or_copy(path, destination / path.name)
        else:
            shutil.copyfile(path.resolve(), destination / path.name)
