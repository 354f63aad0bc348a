import errno
import json
import os
import shutil
import signal
import sys

import hub
import pytest
import tiny
import torch
import transformers as tf
from processes import run, start_script
from safetensors.torch import load_file, save_file

import oblivion
from oblivion import InputError, OblivionForCausalLM
from oblivion.checkpoints import writer
from oblivion.utils.files import lock_folder


@pytest.fixture
def donor(parents, tmp_path):
    """A copy of a donor to damage, and a recipe that uses it."""
    folder = shutil.copytree(parents / "llama", tmp_path / "donor")
    return folder, {"host": str(parents / "gpt2"), "seams": [tiny.seam("a", str(folder), 1, 2, 1)]}


def shard_with(folder, name):
    return folder / json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"][name]


def refused(recipe, tmp_path, message):
    before = set(tmp_path.iterdir())
    with pytest.raises(InputError, match=message):
        oblivion.fuse(recipe, tmp_path / "out")
    assert set(tmp_path.iterdir()) == before


def test_the_checkpoint_holds_the_host_and_the_block_under_the_donors_numbers(fused, parents):
    saved = load_file(fused / "model.safetensors")
    host, donor = (tf.AutoModelForCausalLM.from_pretrained(parents / name) for name in ("gpt2", "llama"))
    want = {f"host.{name}": weight for name, weight in host.named_parameters()}
    for index in (1, 2):
        want |= donor.model.layers[index].state_dict(prefix=f"seams.llama.block.layers.{index}.")
    tiny.close({name: tensor for name, tensor in saved.items() if "put_stitch" not in name}, want, 0)
    model = OblivionForCausalLM.from_pretrained(fused)
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert str(parents) not in (fused / "config.json").read_text()


def test_experts_stored_one_by_one_are_stacked_and_the_output_is_sharded(parents, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 30_000)
    mixtral = str(parents / "mixtral")
    recipe = {"host": mixtral, "dtype": "bfloat16", "seams": [tiny.seam("a", mixtral, 1, 1, 2)]}
    model = OblivionForCausalLM.from_pretrained(oblivion.fuse(recipe, tmp_path / "out"))
    stock = tf.AutoModelForCausalLM.from_pretrained(mixtral, dtype=torch.bfloat16)
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 3
    tiny.close(model.host.state_dict(), stock.state_dict(), 0)
    tiny.close(model.seams.a.block.layers[1].state_dict(), stock.model.layers[1].state_dict(), 0)
    inputs = {"input_ids": tiny.ids(2, 9), "labels": tiny.ids(2, 9), "output_router_logits": True}
    assert model(**inputs).loss == stock(**inputs).loss


def test_only_the_needed_shards_are_downloaded(parents, tmp_path):
    recipes = [{"host": "org/gpt2", "seams": [tiny.seam("a", "org/qwen", 2, 3, 1)]}]
    recipes += [{"host": host, "seams": []} for host in ("org/gated", "org/absent")]
    recipes += [{"host": "org/gpt2", "revision": "v9", "seams": []}]
    script = (
        f"import oblivion\nfor n, recipe in enumerate({recipes}):\n"
        "    try: print(oblivion.fuse(recipe, str(n)))\n"
        "    except oblivion.InputError as error: print(error)"
    )
    with hub.serving(parents) as (endpoint, downloads):
        said = run(sys.executable, "-c", script, cwd=tmp_path, HF_ENDPOINT=endpoint, HF_HOME=str(tmp_path / "home"))
    index = json.loads((parents / "qwen" / "model.safetensors.index.json").read_text())["weight_map"]
    needed = {shard for name, shard in index.items() if ".layers.2." in name or ".layers.3." in name}
    assert {name for repo, name in downloads if repo == "qwen" and name.endswith(".safetensors")} == needed
    assert len(needed) < len(set(index.values())) / 2
    assert json.loads((tmp_path / "0" / "config.json").read_text())["seams"][0]["revision"] == hub.COMMIT
    for line, cause in zip(said.splitlines(), ["0", "is gated", "neither a folder", "no revision 'v9'"], strict=True):
        assert cause in line


def test_a_cut_off_shard_is_named(donor, tmp_path):
    shard = shard_with(donor[0], "model.layers.2.mlp.up_proj.weight")
    shard.write_bytes(shard.read_bytes()[:-10])
    refused(donor[1], tmp_path, f"{shard.name} is cut off")


def test_a_missing_shard_is_named(donor, tmp_path):
    shard = shard_with(donor[0], "model.layers.2.mlp.up_proj.weight")
    shard.unlink()
    refused(donor[1], tmp_path, f"has no {shard.name}")


def test_a_misshapen_tensor_is_named(donor, tmp_path):
    name = "model.layers.2.mlp.up_proj.weight"
    shard = shard_with(donor[0], name)
    save_file({key: x.clone() for key, x in load_file(shard).items()} | {name: torch.zeros(3)}, shard)
    refused(donor[1], tmp_path, rf"{name} is \[3\]")


def test_pickles_and_remote_code_are_refused(donor, tmp_path):
    folder, recipe = donor
    (folder / "model.safetensors.index.json").rename(folder / "pytorch_model.bin")
    refused(recipe, tmp_path, "never loaded")
    (folder / "code.py").write_text("raise SystemExit('ran')")
    (folder / "config.json").write_text('{"model_type": "homemade", "auto_map": {"AutoConfig": "code.Config"}}')
    refused(recipe, tmp_path, "implements the model type 'homemade'")


def test_an_existing_or_busy_folder_is_left_alone(recipe, tmp_path):
    with lock_folder(tmp_path / ".out.partial"):
        refused(recipe, tmp_path, "Another command is working")
    (tmp_path / "out").mkdir()
    refused(recipe, tmp_path, "already exists")


def test_a_full_disk_is_found_before_or_while_writing(recipe, tmp_path, monkeypatch):
    def fail(*args, **kwargs):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(writer, "save_file", fail)
    refused(recipe, tmp_path, "disk filled up")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(9000, 8000, 1000))
    refused(recipe, tmp_path, "disk is too full")


def test_a_killed_fuse_leaves_no_output_and_the_next_cleans_up(recipe, fused, tmp_path):
    (tmp_path / "script.py").write_text(
        "import os, oblivion, oblivion.checkpoints.writer as writer\n"
        "writer.ShardWriter.finish = lambda self: (self._flush(), os.kill(os.getpid(), 9))\n"
        f"oblivion.fuse({recipe}, {str(tmp_path / 'out')!r})"
    )
    (job := start_script(tmp_path / "script.py")).join()
    assert job.exitcode == -signal.SIGKILL
    (tmp_path / "script.py").unlink()
    assert not (tmp_path / "out").exists()
    out = oblivion.fuse(recipe, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [out]
    assert (out / "model.safetensors").read_bytes() == (fused / "model.safetensors").read_bytes()


def test_calibration_is_ridge_regression_at_tokens_that_end_together(recipe, parents, tmp_path):
    texts = [f"the {n} thin things in the café make {n**3}" for n in range(6)]
    (tmp_path / "data.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    out = oblivion.fuse(recipe, tmp_path / "out", calibrate=tmp_path / "data.jsonl")

    def streams(name, text):
        """The stream before layer 1 of the donor or after layer 1 of the host, by the text read so far."""
        ids = tokenizers[name](text).input_ids
        states = models[name](torch.tensor([ids]), output_hidden_states=True).hidden_states[1 + (name == "gpt2")][0]
        return {tokenizers[name].decode(ids[: n + 1]): state for n, state in enumerate(states)}

    tokenizers = {name: tf.AutoTokenizer.from_pretrained(parents / name) for name in ("gpt2", "llama")}
    models = {name: tf.AutoModelForCausalLM.from_pretrained(parents / name) for name in tokenizers}
    pairs = []
    for text in texts:
        host, donor = streams("gpt2", text), streams("llama", text)
        assert len(donor) < len(host)
        pairs += [(host[prefix], donor[prefix]) for prefix in donor if text.startswith(prefix)]
    x, y = (torch.stack(side).double() for side in zip(*pairs, strict=True))
    x = x / x.square().mean(-1, keepdim=True).sqrt()
    penalty = (1e-3 * len(x)) ** 0.5 * torch.eye(32)
    want = torch.linalg.lstsq(torch.cat([x, penalty]), torch.cat([y, torch.zeros(32, 24)])).solution.T
    tiny.close(load_file(out / "model.safetensors")["seams.llama.input_stitch.weight"], want.float())


def test_a_parent_in_8_bits_whose_config_does_not_say_so_is_refused(tmp_path):
    model = tiny.stock(tiny.llama())
    model.model.layers[1].mlp.up_proj.to(torch.float8_e4m3fn)
    with pytest.raises(InputError, match="is quantised"):
        oblivion.fuse({"host": (model, tiny.tokenizer()), "seams": []}, tmp_path / "out")
