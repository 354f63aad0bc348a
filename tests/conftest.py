import gc
import io
import logging
import os
import sys
import tempfile

# Set before Transformers is imported: remote code is cached by folder name, and tests reuse names.
MODULES = tempfile.TemporaryDirectory()
os.environ["HF_MODULES_CACHE"] = MODULES.name
os.environ["HF_DATASETS_CACHE"] = MODULES.name
os.environ["HF_ASSETS_CACHE"] = f"{MODULES.name}/assets"
gc.set_threshold(100_000)

import torch  # noqa: E402

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read as the kernels are defined
    torch.use_deterministic_algorithms(True, warn_only=True)  # which fills uninitialised memory with NaN

import pytest  # noqa: E402
import tiny  # noqa: E402

import oblivion  # noqa: E402
from oblivion.cli.main import main  # noqa: E402
from oblivion.fast import graph_capture  # noqa: E402
from oblivion.fast.switch import KernelError  # noqa: E402


def pytest_runtest_setup():
    """`Trainer`, `eval` and batching each run a full collection, which would walk all that was imported so far."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def no_logged_deprecations():
    """Transformers logs many of its deprecations instead of raising warnings."""
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logger = logging.getLogger("transformers")
    logger.addHandler(handler)
    torch.manual_seed(0)
    yield
    logger.removeHandler(handler)
    stocks_own = "Passing `generation_config` together with"  # assisted decoding does that to any assistant
    assert not [text for text in messages if "deprecated" in text.lower() and not text.startswith(stocks_own)]


@pytest.fixture(params=tiny.MODELS)
def model(request):
    return tiny.MODELS[request.param]()


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Gives the folder of one of `tiny.MODELS`, which is not to be changed."""
    root = tmp_path_factory.mktemp("saved")
    return lambda name: root / name if (root / name).exists() else tiny.save(name, root / name)


@pytest.fixture(scope="session")
def parents(tmp_path_factory):
    """A folder of small published checkpoints: sharded, multimodal, tied, and with experts stored one by one."""
    root = tmp_path_factory.mktemp("parents")
    for seed, name in enumerate(["glimmer", "qwen", "gemma", "gpt2", "llama", "mixtral"]):
        tiny.stock(getattr(tiny, name)(), seed).save_pretrained(root / name, max_shard_size="40kB")
        merges = [("t", "h"), ("th", "e"), ("i", "n")] if name == "llama" else []
        (tiny.glimmer_processor() if name == "glimmer" else tiny.tokenizer(merges)).save_pretrained(root / name)
    return root


@pytest.fixture(scope="session")
def recipe(parents):
    return {"host": str(parents / "gpt2"), "seams": [tiny.seam("llama", str(parents / "llama"), 1, 2, 1)]}


@pytest.fixture(scope="session")
def fused(recipe, tmp_path_factory):
    return oblivion.fuse(recipe, tmp_path_factory.mktemp("fused") / "model")


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "corpus.txt"
    path.write_text("".join(f"the {n} thin things in the tin make {n * n}\n" for n in range(40)))
    return path


@pytest.fixture
def command(monkeypatch, capsys):
    def command(*arguments, typed="", status=0):
        monkeypatch.setattr(sys, "argv", ["oblivion", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main()
        output = capsys.readouterr()
        assert exit.value.code == status, output.err
        return output.err if status else output.out

    return command


@pytest.fixture
def captures(monkeypatch):
    """Has an entry for each graph that is captured. Without a GPU, a replay runs the step again."""
    seen = []
    capture = graph_capture.capture if torch.cuda.is_available() else lambda step, *where: step
    monkeypatch.setattr(graph_capture, "capture", lambda *args: seen.append(1) or capture(*args))
    monkeypatch.setattr(graph_capture, "is_on_one_gpu", lambda model: True)
    return seen


@pytest.fixture
def kernels(monkeypatch):
    """The names of the kernels that ran. Adding "on" lets them run, in fp32 too."""
    from oblivion.fast import attention, delta_net, kernel_decode, layer, linears, modules, moe  # they need Triton

    ran = set()
    for tiles in (kernel_decode.TILES, kernel_decode.INT8_TILES):
        for name, tile in tiles.items():  # fewer programs to interpret, and several blocks in a fused one
            columns = 16 if name.startswith(("normed", "residual")) else tile.columns
            monkeypatch.setitem(tiles, name, tile._replace(rows=8, columns=columns))
    monkeypatch.setattr(linears, "triton_applies", lambda x: "on" in ran and not KernelError.has_occurred)

    def spy(home, attribute, name):
        kernel = getattr(home, attribute)
        monkeypatch.setattr(home, attribute, lambda *args, **kwargs: ran.add(name) or kernel(*args, **kwargs))

    spy(layer.FastLayer, "_run", "layer")
    homes = {
        modules: ["project_gated", "glu", "rms_norm"],
        attention: ["attend_step", "rotate"],
        delta_net: ["delta_rule", "delta_step"],
        linears: ["int8_linear"],
        moe: ["choose_by_softmax", "few_token_experts", "sorted_experts"],
    }
    for home, names in homes.items():
        for name in names:
            spy(home, name, name)
    return ran
