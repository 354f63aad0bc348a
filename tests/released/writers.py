"""What each pinned commit writes. record.py runs this against that commit's code, from inside the commit's folder.

Only public names are used, so that test_released.py can share the inputs and settings. The code files of each
checkpoint are deleted, since the tests open it with today's code.
"""

import json
import shutil
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import omni
import tiny
import torch
import transformers as tf
import yaml
from safetensors.torch import load_file, save_file
from transformers.trainer_callback import CallbackHandler

import oblivion

RUN = {"tokens": 1500, "seq_len": 64, "save_minutes": 1e-9}  # a checkpoint after every step
CUT_OFF_STEP = 3
DATA = Path("data.jsonl")
CUT = tiny.seam("llama", "llama", 1, 2, 1, gate=0.8, bypass=True, max_relative_rms=2)
VOTE = {"name": "voter", "donor": "llama"}
WRITER = {"name": "writer", "donor": "llama", "after_layer": -1, "stitch_width": 12, "learned_gate": True}


def text_inputs():
    """Every ordinary token of the host. Some of them have no single counterpart in the other parent."""
    return {"input_ids": torch.arange(len(tiny.SPECIAL), len(tiny.SPECIAL) + 258).view(6, 43)}


def media_inputs(processor):
    chat = omni.chat(("image", omni.pixels(30, 30)), ("audio", omni.tone(0.2, 16_000)))
    return processor.apply_chat_template(chat, **omni.PROMPT)


def load(folder):
    """Open a checkpoint in fp32 with the installed code. No tensor may be missing or left over."""
    (architecture,) = json.loads((folder / "config.json").read_text())["architectures"]
    model, report = getattr(oblivion, architecture).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    return model


@torch.no_grad()
def last_logits(folder, **options):
    """The logits that are kept for a fusion, or for a model with encoders: those of each row's last two tokens."""
    model = load(folder)
    if "audio" in model.input_modalities:
        inputs = media_inputs(oblivion.AttachedProcessor.from_pretrained(folder, trust_remote_code=False))
    else:
        inputs = text_inputs()
    return model(**inputs, **options).logits[:, -2:].contiguous()


def stitches_in(folder):
    return {name: tensor for name, tensor in load_file(folder / "model.safetensors").items() if "stitch" in name}


def in_float32():
    """A CPU with bf16 instructions would calibrate in the parents' own dtype, and get other weights."""
    return mock.patch.object(torch.cpu, "_is_avx512_bf16_supported", lambda: False)


@contextmanager
def before_each_step(action):
    """Call `action(step, optimizer)` as any `Trainer` begins a step. `step` is the number of steps already taken."""
    on_step_begin = CallbackHandler.on_step_begin

    def watched(handler, args, state, control, **kwargs):
        action(state.global_step, handler.optimizer)
        return on_step_begin(handler, args, state, control, **kwargs)

    with mock.patch.object(CallbackHandler, "on_step_begin", watched):
        yield


def keep(folder, name):
    """Copy a folder that the commit wrote, without code, caches or logs."""
    shutil.rmtree(name, ignore_errors=True)
    unwanted = shutil.ignore_patterns("*.py", "__pycache__", "blocks", "training", ".*")
    return Path(shutil.copytree(folder, name, ignore=unwanted))


def expect(logits, folder):
    save_file({"logits": logits}, folder / "expected.tensors")


def write_models(scratch):
    """One model of each kind. Weights are stored in bf16 to keep them small, and the logits computed in fp32."""
    for name in tiny.FIVE:
        saved = tiny.save(name, scratch / name)
        model = type(tiny.MODELS[name]()).from_pretrained(saved, dtype=torch.bfloat16)
        model.save_pretrained(saved)
        inputs = {"input_ids": tiny.ids(1, 12)}
        if "audio" in model.input_modalities:
            inputs = media_inputs(omni.processor_for(model))
        expect(load(saved)(**inputs).logits[:, -6:].detach().contiguous(), keep(saved, name))


def write_parents(host_merges):
    """Two stock models with different tokenizers, and some data."""
    for name, merges in (("gpt2", host_merges), ("llama", [("t", "h"), ("th", "e")])):
        tiny.stock(getattr(tiny, name)()).bfloat16().save_pretrained(name)
        tiny.tokenizer(merges).save_pretrained(name)
    rows = [{"text": f"the {n} thin tins make {n * n}. " * (1 + n % 5)} for n in range(20)]
    rows += [{"messages": [{"role": "user", "content": "Two?"}, {"role": "assistant", "content": "Four."}]}]
    DATA.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_parents_and_recipe(scratch):
    write_parents(host_merges=[])
    Path("recipe.yaml").write_text(yaml.safe_dump({"host": "gpt2", "dtype": "float32", "seams": [CUT]}))


def write_parents_with_unshared_tokens(scratch):
    write_parents(host_merges=[("i", "n"), ("m", "a")])


def write_calibrated_stitches(scratch):
    with in_float32():
        fused = oblivion.fuse("recipe.yaml", scratch / "calibrated", calibrate=DATA)
    save_file(stitches_in(fused), "calibrated.tensors")


def write_cut_off_run(scratch):
    """A fresh fusion, and the folder of a run on it that was interrupted."""

    def interrupt(step, optimizer):
        if step == CUT_OFF_STEP:
            raise KeyboardInterrupt

    recipe = {"host": "gpt2", "dtype": "float32", "seams": [CUT]}
    fused = keep(oblivion.fuse(recipe, scratch / "fused", calibrate=DATA), "fused")
    with before_each_step(interrupt), suppress(KeyboardInterrupt):
        oblivion.train(fused, DATA, scratch / "trained", **RUN)
    settings = keep(scratch / "trained.run", "trained.run") / "run.json"
    # Formats 1 and 2 know their model by its path.
    settings.write_text(settings.read_text().replace(str(fused.resolve()), "FUSED"))


def write_cut_off_run_alone(scratch):
    """The same, for a commit of which nothing else is kept."""
    write_parents(host_merges=[])
    write_cut_off_run(scratch)
    shutil.rmtree("gpt2")
    shutil.rmtree("llama")


def write_end_of_unbroken_run(scratch):
    save_file(stitches_in(oblivion.train("fused", DATA, scratch / "unbroken", **RUN)), "trained.tensors")


def fuse_and_train(folder, *seams):
    """The rate is high, so that every trained tensor grows large enough to show a fault."""
    fused = oblivion.fuse({"host": "gpt2", "seams": list(seams)}, folder.with_suffix(".fresh"), calibrate=DATA)
    return oblivion.train(fused, DATA, folder, tokens=3000, seq_len=64, learning_rate=0.02)


def write_fusions(scratch):
    folders = {
        "vote": oblivion.fuse({"host": "gpt2", "seams": [VOTE]}, scratch / "vote", calibrate=DATA),
        "anchored_cut": fuse_and_train(scratch / "anchored_cut", CUT),
        "writer": fuse_and_train(scratch / "writer", WRITER),
    }
    for name, folder in folders.items():
        expect(last_logits(folder), keep(folder, name))
    write_extract(fuse_and_train(scratch / "three_seams", VOTE, CUT, WRITER), "extracted_seams")


def write_encoders(scratch):
    whisper_config, whisper_features = omni.whisper()
    encoders = {
        "vit": (tf.ViTModel(tf.ViTConfig(**omni.VIT)), tf.ViTImageProcessor(size=omni.SIDE)),
        "whisper": (tf.WhisperModel(whisper_config), whisper_features),
    }
    for name, (model, preprocessor) in encoders.items():
        tiny.scramble(model).bfloat16().save_pretrained(name)
        preprocessor.save_pretrained(name)
    options = {"vision_encoder": "vit", "audio_encoder": "whisper", "image_tokens": 4}
    attached = oblivion.attach("llama", scratch / "encoders", **options)
    expect(last_logits(attached), keep(attached, "encoders"))
    write_extract(attached, "extracted_projectors")


def write_extract(model, name):
    """An `extract` folder. Its recipe is then pointed at the parents beside it, as a user who moved them would."""
    folder = keep(oblivion.extract(model, model.with_suffix(".extracted")), name)
    recipe = folder / "recipe.yaml"
    recipe.write_text(recipe.read_text().replace(str(Path.cwd()), ".."))
    expect(last_logits(model), folder)


# The parts of each commit, in the order in which they need each other.
PARTS = {
    # The last commit that can write a run of format 1.
    "8cafc01": {"run": write_cut_off_run_alone},
    "082526c": {
        "models": write_models,
        "parents": write_parents_and_recipe,
        "run": write_cut_off_run,
        "calibrated": write_calibrated_stitches,
    },
    "eeb53b5": {
        "parents": write_parents_with_unshared_tokens,
        "fusions": write_fusions,
        "encoders": write_encoders,
        "run": write_cut_off_run,
        "unbroken": write_end_of_unbroken_run,
    },
}


def main(package, commit, *parts):
    for module in (oblivion, tiny):
        assert Path(module.__file__).is_relative_to(package), f"{module.__file__} is not from {commit}"
    for part in parts or PARTS[commit]:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as scratch:
            PARTS[commit][part](Path(scratch))


if __name__ == "__main__":
    main(*sys.argv[1:])
