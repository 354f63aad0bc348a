"""Writes the code that a saved checkpoint carries, so that it loads with `trust_remote_code=True` and no package.

A checkpoint gets only the files that its model runs. Transformers cannot load remote code from sub-folders, so they
lie side by side: fast/graphs.py becomes fast_graphs.py, and imports are rewritten to match. Nothing else writes code.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from transformers import PreTrainedConfig

from ..base_families import is_own_config, own_model_class
from ..base_parts import MODEL_CLASS_NAMES, OPTIONAL_PARTS
from ..fast.switch import MIN_LAYER_NORM_WIDTH
from ..utils.files import write_text
from ..utils.models import host_of, modalities, seams_of
from .source import Source

ROOT = Path(__file__).parents[1]
HANDLER = "handler.py"  # the entry point of an Inference Endpoint, which `oblivion card` writes
ENDPOINT_MODULE = "serving.requests"  # what that file imports
PARTS_FILE = "base_parts.py"
RELATIVE_IMPORT = re.compile(r"^(?P<start> *from )(?P<dots>\.+)(?P<module>[\w.]+)(?= import )", re.MULTILINE)

PARTS_TEMPLATE = '''\
"""Finds the code that only some of our models need, and imports it when it is first asked for.

This copy was written for one checkpoint, and lists only what its model runs.
"""

from typing import Any

MODEL_CLASS_NAMES = {{
{class_names}}}


def find_model(name: str) -> Any:
    """Our model class of this name, or None if this checkpoint has no use for it."""
    found: Any = None
{model_imports}    return found


def find(name: str) -> Any:
    """The optional part of this name, or None if this checkpoint has no use for it."""
    found: Any = None
{part_imports}    return found
'''


class FlatCode:
    """A set of our modules, each with all that it imports, as the flat files of a checkpoint.

    Attributes:
        files: The text of each file by its name. A file comes after those that it imports.
    """

    def __init__(self) -> None:
        self.files: dict[str, str] = {}

    def add(self, module: str) -> str:
        """Add a module, such as "fast.graphs", and return its flat name, such as "fast_graphs"."""
        flat_name = module.replace(".", "_")
        filename = f"{flat_name}.py"
        if filename in self.files or filename == PARTS_FILE:  # the checkpoint gets its own list of parts
            return flat_name

        def flatten_import(match: re.Match[str]) -> str:
            package = module.split(".")[: -len(match["dots"])]
            imported = ".".join([*package, match["module"]])
            return f"{match['start']}.{self.add(imported)}"

        source = ROOT.joinpath(*module.split(".")).with_suffix(".py").read_text(encoding="utf-8")
        self.files[filename] = RELATIVE_IMPORT.sub(flatten_import, source)
        return flat_name

    def lazy_imports(self, module_of: dict[str, str]) -> str:
        """Add these names' modules, and return the lines of a function that imports each name on demand."""
        lines = []
        for name, module in module_of.items():
            lines.append(f'    if name == "{name}":\n')
            lines.append(f"        from .{self.add(module)} import {name} as found\n")
        return "".join(lines)


def module_of(model_or_config_class: type) -> str:
    """The name of the root module that defines one of our classes."""
    return model_or_config_class.__module__.rpartition(".")[2]


def code_for(folder: Path, endpoint: bool = False) -> dict[str, str]:
    """Today's files for the model in `folder`, by name, with those of its processor if it has one of ours.

    The endpoint's files are included if `endpoint` asks for them, or if the folder has an endpoint's handler.
    """
    config = Source(folder).config
    configs = list(_nested_configs(config))
    # The model's own class is listed too. Every file then leads to all the others, so Transformers, which caches code
    # by a hash of what a file imports, tells two checkpoints apart by all of their code.
    model_classes = filter(None, map(own_model_class, configs))
    models = {model_class.__name__: module_of(model_class) for model_class in model_classes}
    parts = {name: OPTIONAL_PARTS[name] for nested in configs for name in _optional_parts(nested)}

    code = FlatCode()
    parts_file = PARTS_TEMPLATE.format(
        class_names="".join(f'    "{model_type}": "{name}",\n' for model_type, name in MODEL_CLASS_NAMES.items()),
        model_imports=code.lazy_imports(models),
        part_imports=code.lazy_imports(parts),
    )
    # A processor saves its own file. Here it gets today's text, and all that it imports.
    for processor_file in sorted(ROOT.glob("processing_*.py")):
        if (folder / processor_file.name).exists():
            code.add(processor_file.stem)
    if endpoint or (folder / HANDLER).exists():
        for module in _endpoint_modules(config):
            code.add(module)
    return {**code.files, PARTS_FILE: parts_file}


def export_code(folder: Path, endpoint: bool = False) -> None:
    """Write the files of `code_for` into `folder`."""
    files = code_for(folder, endpoint)
    for name, text in files.items():
        write_text(folder / name, text)
    # As it saves, Transformers copies every model that the root's base_parts.py can import. Those copies go again.
    for original in ROOT.glob("*.py"):
        copy = folder / original.name
        if original.name not in files and copy.is_file() and copy.read_bytes() == original.read_bytes():
            copy.unlink()


def _nested_configs(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    """`config` and every config within it: those of a host, of donors, of a text model and of towers."""
    yield config
    children = [value for value in vars(config).values() if isinstance(value, PreTrainedConfig)]
    children += [seam.donor_config for seam in seams_of(config)]
    for child in children:
        yield from _nested_configs(child)


def _optional_parts(config: PreTrainedConfig) -> list[str]:
    """The parts that one config's own layers use. Our configs list theirs, and for a stock one we work them out."""
    if is_own_config(config):
        return config.optional_parts()
    parts = []
    # GPT-2 has nothing to replace but its layer norms, which gain from a kernel only if they are wide.
    if config.model_type != "gpt2" or config.n_embd >= MIN_LAYER_NORM_WIDTH:
        parts.append("REPLACEMENTS")
    if config.model_type != "gpt2":
        parts += ["prefer_backend", "FastAttention", "FastLayer"]
    if getattr(config, "num_experts_per_tok", None):
        parts += ["FastExperts", "FastMoE"]
    if hasattr(config, "linear_conv_kernel_dim"):
        parts.append("FastDeltaNet")
    return parts


def _endpoint_modules(config: PreTrainedConfig) -> list[str]:
    """What an endpoint imports: its reader of requests, and a wrapper for the processor of a stock model that sees."""
    host = host_of(config)
    if host.model_type == "muse_glimmer":  # it is saved with Transformers' processor, but ours serves it too
        return [ENDPOINT_MODULE, "processing_muse_spark"]
    if modalities(config) and not is_own_config(host):
        return [ENDPOINT_MODULE, "utils.stock_media"]
    return [ENDPOINT_MODULE]
