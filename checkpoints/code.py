"""The code that a checkpoint carries: the files that its model runs, side by side. Nothing else writes code.

A file from one of our folders takes the folder's name as a prefix, so that fast/graphs.py becomes fast_graphs.py.
"""

import itertools
import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers.utils import CONFIG_NAME

from ..base_config import with_image_class
from ..base_families import OWN
from ..base_parts import HOMES
from ..fast.switch import FAMILIES, WIDE
from ..utils.files import read_json, write_text

ROOT = Path(__file__).parents[1]
HANDLER = "handler.py"
BACKUP = ".previous"
IMPORT = re.compile(r"^( *from )(\.+)([\w.]+)(?= import )", re.MULTILINE)
# What this release or an earlier one may have written.
OURS = re.compile(
    r"errors\.py|attached_encoders\.py|(base|configuration|fast|generation|kernels|layers|media|modeling|muse_spark"
    r"|oblivion|omni|processing|qwen3_omni|serving|step3p5|utils)_\w+\.py"
)
FAST_PARTS = {
    "Rnj1Config": ["FastChunkedMask"],
    "Step3p5Config": ["fast_experts", "fast_routing"],
    "MuseSparkOmniConfig": ["FastWindows"],
    "Qwen3OmniConfig": ["FastWindows"],
}
FOR_ATTENTION = ["prefer_backend", "FastAttention", "FastLayer"]
PARTS = '''"""The parts that this model runs. Each is imported when it is first asked for."""

from typing import Any


def find(name: str) -> Any:
    """The class or function, or None if this model has no use for it."""
    part: Any = None
{}    return part
'''


def _sections(fields: Any) -> Iterator[dict[str, Any]]:
    if isinstance(fields, dict):
        yield fields
    for inner in fields.values() if isinstance(fields, dict) else fields if isinstance(fields, list) else ():
        yield from _sections(inner)


def _parts(fields: dict[str, Any]) -> list[str]:
    """The model's own classes are among them, so that Transformers tells two checkpoints apart by all of their code."""
    parts = ["install_fast_paths", "list_fast_paths", "GraphDecoder", "BatchGraphs"]
    for section in _sections(fields):
        model_type = section.get("model_type")
        if model_type in OWN and (section is fields or model_type != "gemma3_text"):
            parts += [*OWN[model_type], *FAST_PARTS.get(OWN[model_type][0], [])]
        parts += FOR_ATTENTION * (model_type in (*FAMILIES, *OWN.keys() - {"oblivion"}))
        is_bare = model_type in (None, "oblivion", "gpt2") and section.get("n_embd", 0) < WIDE  # nothing to replace
        parts += ["REPLACEMENTS"] * (not is_bare)
        parts += ["FastDeltaNet"] * ("linear_conv_kernel_dim" in section)
        parts += ["TokenMap", "TokenReader"] * (section.get("reads") == "tokens" or "writes_after_media" in section)
        parts += ["Vote", "through_the_vote"] * bool(section.get("votes"))
    return list(dict.fromkeys(parts))


def _flattened(module: str, files: dict[str, str]) -> str:
    """Add a module such as "fast.graphs" to `files`, with all that it imports. Returns its flat name."""

    def flatten(found: re.Match) -> str:
        target = [*module.split(".")[: -len(found[2])], found[3]]
        return f"{found[1]}.{_flattened('.'.join(target), files)}"

    flat = module.replace(".", "_")
    if f"{flat}.py" not in files:
        files[f"{flat}.py"] = ""
        source = ROOT.joinpath(*module.split(".")).with_suffix(".py")
        files[f"{flat}.py"] = IMPORT.sub(flatten, source.read_text(encoding="utf-8"))
    return flat


def code_for(folder: Path, endpoint: bool = False) -> dict[str, str]:
    """Today's files for the model in `folder`, and for its processor and its endpoint if it has those."""
    fields, files = read_json(folder / CONFIG_NAME), {"base_parts.py": ""}
    branch = '    if name == "{0}":\n        from .{1} import {0} as part\n'
    branches = [branch.format(part, _flattened(HOMES[part], files)) for part in _parts(fields)]
    files["base_parts.py"] = PARTS.format("".join(branches))
    modules = [
        x
        for x in ("processing_muse_spark", "processing_qwen3_omni", "processing_attached")
        if (folder / f"{x}.py").exists()
    ]
    if endpoint or any((folder / f"{x}_requests.py").exists() for x in ("serving", "generation")):
        host = fields.get("host_config", fields)
        if host.get("model_type") == "muse_glimmer":  # it is saved with stock's processor, and ours serves it too
            modules.append("processing_muse_spark")
        elif host.get("model_type") not in OWN and (host.get("vision_config") or host.get("audio_config")):
            modules.append("utils.stock_media")
        modules.append("serving.requests")
    for module in modules:
        _flattened(module, files)
    return files


def export_code(folder: Path, endpoint: bool = False) -> None:
    """Write those files. Whatever they import goes in before them."""
    for name, text in reversed(code_for(folder, endpoint).items()):
        write_text(folder / name, text)


def other_code(folder: Path) -> list[Path]:
    """The files of ours in `folder` that are not today's."""
    files = code_for(folder)
    ours = (path for path in sorted(folder.glob("*.py")) if OURS.fullmatch(path.name))
    return [path for path in ours if path.read_text(encoding="utf-8", errors="replace") != files.get(path.name)]


def backup_name(path: Path) -> Path:
    """A name beside `path` under which to keep it."""
    names = (path.with_name(path.name + BACKUP + (str(n) if n > 1 else "")) for n in itertools.count(1))
    return next(name for name in names if not name.exists())


def replace_code(folder: Path) -> Path:
    """Give `folder` today's code and no other. Returns the folder in which its earlier code is kept."""
    (kept := backup_name(folder / "code")).mkdir()
    fields, stale = read_json(folder / CONFIG_NAME), [x for x in other_code(folder) if x.name not in code_for(folder)]
    for path in (folder / CONFIG_NAME, *folder.glob("*.py")):
        shutil.copyfile(path, kept / path.name)
    export_code(folder)
    if (folder / HANDLER).exists():  # it may have been edited, so only its way into our code changes
        handler = (folder / HANDLER).read_text(encoding="utf-8")
        write_text(folder / HANDLER, handler.replace("generation_requests", "serving_requests"))
    names = {auto: reference.rpartition(".")[2] for auto, reference in fields["auto_map"].items()}
    fields["auto_map"] |= {auto: f"{HOMES[name]}.{name}" for auto, name in names.items() if name in HOMES}
    fields["auto_map"] = with_image_class(fields["auto_map"], fields.get("host_config", fields).get("vision_config"))
    write_text(folder / CONFIG_NAME, json.dumps(fields, indent=2) + "\n")
    for path in stale:
        path.unlink()
    return kept
