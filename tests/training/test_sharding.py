"""Several ranks, or several devices, against one."""

import json
import shutil
import sys

import pytest
import tiny
import torch
import yaml
from processes import OBLIVION, ROOT, free_port, run, run_script
from safetensors.torch import load_file, save_file

import oblivion
from oblivion import InputError
from oblivion.checkpoints.loading import load_model
from oblivion.checkpoints.source import Source


@pytest.mark.parametrize(
    "names",
    [["flagship", "rnj1", "step3p5"], ["muse_spark", "qwen3_omni", "own_parents"], ["voting", "attached"]],
    ids="+".join,
)
def test_every_way_of_sharding_equals_one_process(names, saved, tmp_path):
    for name in names:
        folder, model = shutil.copytree(saved(name), tmp_path / name), tiny.MODELS[name]()
        model.save_pretrained(tmp_path / "code" / name)  # without a processor, as the ranks will
        for rank in (0, 1):
            batch = {key: x.contiguous().clone() for key, x in tiny.rank_batch(model, rank).items()}
            save_file(batch, folder / f"batch{rank}.tensors")
    said = run_script("sharded.py", *(tmp_path / name for name in names), ranks=2)
    assert said.count("agreed") == 2 * sum(
        3 if name in ("flagship", "rnj1", "voting", "attached") else 5 for name in names
    )


def test_expert_counts_and_vision_are_shared_between_ranks(tmp_path):
    assert run_script("two_ranks.py", tmp_path, ranks=2).count("agreed") == 2


@pytest.mark.parametrize(("config", "option"), [("ddp", "lora"), ("fsdp", "lora"), (None, "full")])
def test_train_on_two_ranks_equals_one_process(config, option, saved, corpus, tmp_path):
    """There are seven rows, so in the last step one rank has none."""
    model, options = saved("own_parents"), {"tokens": 7 * 64 - 30, "seq_len": 64, "learning_rate": 1e-3}
    flags = [f"--{option}", "--batch-size=1", *(f"--{name.replace('_', '-')}={x}" for name, x in options.items())]
    words = ["train", model, "--data", corpus, "--out", tmp_path / "two", *flags]
    if config:
        launch = ["-m", "accelerate.commands.launch", "--config_file", ROOT / "launch" / f"{config}.yaml"]
        run(sys.executable, *launch, "--num_processes", 2, "--main_process_port", free_port(), *OBLIVION, *words)
    else:
        run_script("command.py", *words, "--shard", ranks=2)
    oblivion.train(model, corpus, tmp_path / "one", batch_size=2, **options, **{option: True})
    start, one, two = (
        load_file(folder / "model.safetensors") for folder in (model, tmp_path / "one", tmp_path / "two")
    )
    moved, apart = (torch.cat([(x.get(name, 0) - one[name]).flatten() for name in one]).norm() for x in (start, two))
    assert apart < 0.01 * moved
    assert sorted(path.name for path in tmp_path.iterdir()) == ["one", "two"]


def test_two_ranks_weigh_each_label_alike_in_a_model_that_only_averages_its_own(parents, tmp_path):
    """The rows differ in length, and in the last step one place is empty."""
    rows = [{"text": "we swam " * length} for length in (1, 9, 2, 14, 5, 11, 3)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    words = ["--data", tmp_path / "rows.jsonl", "--batch-size=2", "--no-packing", "--learning-rate=0.01"]
    run_script("command_in_parts.py", "train", parents / "llama", "--out", tmp_path / "two", *words, ranks=2)
    oblivion.train(parents / "llama", rows, tmp_path / "one", batch_size=4, packing=False, learning_rate=0.01)
    tiny.close(*(load_file(tmp_path / name / "model.safetensors") for name in ("two", "one")), 1e-3)


def test_a_slow_save_outlasts_the_timeout_of_the_other_ranks():
    assert run_script("slow_first_rank.py", ranks=2).count("saved") == 2


def test_a_sharded_run_resumes_to_the_same_weights(saved, corpus, tmp_path):
    run_script("sharded_resume.py", saved("step3p5"), corpus, tmp_path, ranks=2)
    tiny.close(*(load_file(tmp_path / name / "model.safetensors") for name in ("resumed", "unbroken")), 0)


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_the_configs_for_several_nodes_differ_only_in_where_they_run(kind):
    from accelerate.commands.config.config_args import load_config_from_file

    one, several = (yaml.safe_load((ROOT / "launch" / f"{kind}{end}.yaml").read_text()) for end in ("", "_nodes"))
    assert load_config_from_file(str(ROOT / "launch" / f"{kind}_nodes.yaml")).num_machines == 2
    assert all(several[key] == x for key, x in one.items() if not key.startswith(("num_", "main_")))


@pytest.mark.parametrize("name", ["step3p5", "muse_spark", "qwen3_omni", "own_parents"])
def test_placed_experts_compute_the_same_and_load_the_ranks_evenly(name, saved, tmp_path):
    (tmp_path / "text.txt").write_text(text := "aaab abba " * 6)
    before = load_model(Source(saved(name)))
    after = load_model(Source(oblivion.place(saved(name), tmp_path / "out", ranks=2, data=tmp_path / "text.txt")))
    ids = torch.tensor([*(tokenizer := Source(saved(name)).tokenizer())(text).input_ids, tokenizer.eos_token_id])
    tiny.close(after(ids[None]).logits, before(ids[None]).logits)

    def busiest(model):
        layers = [module for module in model.modules() if hasattr(module, "experts")]
        return torch.stack([tiny.expert_counts(model, moe, [ids]).view(2, -1).sum(1).max() for moe in layers])

    assert (busiest(after) <= busiest(before)).all()
    assert busiest(after).sum() < busiest(before).sum()


def test_placement_takes_measured_loads_and_refuses_what_does_not_fit(saved, tmp_path):
    model, layer = saved("step3p5"), "model.layers.1.moe"
    out = oblivion.place(model, tmp_path / "out", ranks=3, loads={layer: [9, 8, 7, 3, 2, 1]})
    old, new = (load_file(folder / "model.safetensors")[f"{layer}.router_bias"] for folder in (model, out))
    assert torch.equal(new, old[[0, 5, 1, 4, 2, 3]])
    for source, ranks, message in [
        (model, 4, "shared equally"),
        (saved("rnj1"), 2, "no routed"),
        (model, 2, "fit no layer"),
    ]:
        with pytest.raises(InputError, match=message):
            oblivion.place(source, tmp_path / "no", ranks=ranks, loads={layer: [1, 2]})


def test_inspect_places_the_flagship_and_says_what_fits():
    four, one = (oblivion.inspect(ROOT, gpus=gpus, context=4096).fit for gpus in ("4x80GB", "48 gb"))
    assert set(four.placement.values()) == {0, 1, 2, 3}
    assert four.fits["inference"] and four.fits["training stitches"] and not four.fits["training everything"]
    assert "cpu" in one.placement.values()
    assert {work for work, fits in one.fits.items() if fits} == {
        "training stitches over 4 bits",
        "training LoRA over 4 bits",
    }
    assert "does not fit" in str(one)
    with pytest.raises(InputError, match="such as 4x80GB"):
        oblivion.inspect(ROOT, gpus="0x80GB")
