"""Finding a cut, fitting it, and measuring what it adds."""

import json
import xml.etree.ElementTree as ElementTree
from contextlib import nullcontext

import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers as tf
from safetensors.torch import load_file

import oblivion
from oblivion import InputError
from oblivion.checkpoints.loading import load_model
from oblivion.checkpoints.source import Source
from oblivion.data.documents import Documents
from oblivion.fusing.plan import plan_fusion
from oblivion.fusing.recipe import read_recipe
from oblivion.fusing.ridge import Ridge, outlier_weights
from oblivion.fusing.scan_cuts import CutSearch
from oblivion.modeling_oblivion import HEAD_MAPS
from oblivion.oblivion_seam import Seam
from oblivion.training import train as training
from oblivion.training.whitening import measure

OPTIONS = {"tokens": 1500, "seq_len": 64}


def weights(folder):
    return load_file(folder / "model.safetensors")


def load(folder):
    return oblivion.OblivionForCausalLM.from_pretrained(folder)


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    path = tmp_path_factory.mktemp("texts") / "texts.jsonl"
    lines = (" ".join(f"the {n} thin tins make {n * m}." for m in range(1 + n % 3)) for n in range(48))
    path.write_text("".join(json.dumps({"text": line}) + "\n" for line in lines))
    return path


@pytest.fixture(scope="module")
def expert(parents, texts, tmp_path_factory):
    """A donor that has learnt the texts."""
    out = tmp_path_factory.mktemp("expert") / "expert"
    return oblivion.train(parents / "llama", texts, out, tokens=14_000, seq_len=64, learning_rate=0.02)


@pytest.fixture(scope="module")
def calibrated(parents, expert, texts, tmp_path_factory):
    recipe = {"host": str(parents / "gpt2"), "seams": [tiny.seam("llama", str(expert), 1, 3, 1, bypass=True)]}
    return oblivion.fuse(recipe, tmp_path_factory.mktemp("calibrated") / "model", calibrate=texts)


def test_a_scan_finds_a_donor_that_knows_the_data_and_its_recipe_fuses(parents, expert, texts, tmp_path):
    seeing = parents / "glimmer"  # so the donor cannot take its place, and the budget is too small for a vote
    found = oblivion.scan(seeing, expert, texts, tmp_path / "best.yaml", budget=25_000)
    assert found.recommendation == "cut" and str(found).startswith("Cut expert into glimmer")
    assert found.grid.donor_loss < found.cuts[0].loss < found.grid.host_loss - 1
    assert "If you need no pictures or video, expert alone is" in found.verdict
    (seam,), best = load(oblivion.fuse(tmp_path / "best.yaml", tmp_path / "fused")).seams.values(), found.cuts[0]
    assert (seam.config.after_layer, seam.config.first_layer) == (best.after_layer, best.first_layer)
    assert sum(weight.numel() for weight in seam.parameters()) == best.parameters
    unbeaten = [
        x for x in found.cuts if not any(y.parameters <= x.parameters and y.promise > x.promise for y in found.cuts)
    ]
    assert found.grid.frontier == sorted(unbeaten, key=lambda cut: cut.parameters) and found.grid.frontier[-1] == best
    drawn = [element.text for element in ElementTree.parse(tmp_path / "best.svg").iter()]
    assert all(f"{cut.loss:.2f}" in drawn and f"{cut.loss:.2f}" in str(found) for cut in found.cuts)
    with pytest.raises(InputError, match="already exists"):
        oblivion.scan(parents / "gpt2", expert, texts, tmp_path / "best.yaml")


def test_a_scan_says_when_a_donor_has_nothing_to_offer_and_then_tries_no_cut(parents, expert, texts, tmp_path):
    for budget in (None, 25_000):
        found = oblivion.scan(expert, parents / "qwen", texts, tmp_path / f"{budget}.yaml", tokens=900, budget=budget)
        assert "nothing to offer" in found.advice[0] and found.grid is None
    assert [path.name for path in tmp_path.glob("*.*")] == ["None.yaml"]  # no vote is within the budget


def grid_of_cuts(host, donor, data):
    plan = plan_fusion(read_recipe({"host": str(host), "seams": [tiny.seam("donor", str(donor), 0, 3, 0)]}))
    search = CutSearch(plan, Documents(data, None), budget=None, tokens=24_000)
    return search.run(load_model(Source(host)), load_model(Source(donor)))


def test_a_model_scanned_against_itself_loses_nothing_where_it_was_cut(expert, texts):
    found = grid_of_cuts(expert, expert, texts)
    assert found.host_loss == pytest.approx(found.donor_loss)
    rejoined = [cut.loss for cut in found.cuts if cut.first_layer == cut.after_layer + 1]
    assert rejoined == pytest.approx([found.donor_loss] * 3, abs=0.03)


def test_a_scan_avoids_layers_whose_advice_the_host_would_drown(parents, expert, texts, tmp_path):
    host = tf.AutoModelForCausalLM.from_pretrained(parents / "gpt2")
    host.transformer.h[-1].mlp.c_proj.weight.data *= 1000
    for part in (host, tiny.tokenizer()):
        part.save_pretrained(tmp_path)
    found = grid_of_cuts(tmp_path, expert, texts)
    *below, last = found.sensitivity.values()
    assert max(below) < 0.1 and last == 1
    promises = [found.sensitivity[cut.after_layer] * (found.host_loss - cut.loss) for cut in found.cuts]
    assert [cut.promise for cut in found.cuts] == pytest.approx(sorted(promises, reverse=True))
    assert found.cuts[0].after_layer == len(below)


def test_a_cpu_without_bf16_scores_in_fp32(texts, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    model = tiny.stock(tiny.llama())
    for dtype in (torch.bfloat16, torch.float32):
        for part in (model.to(dtype), tiny.tokenizer()):
            part.save_pretrained(tmp_path / str(dtype))
    narrow, wide = (oblivion.eval(tmp_path / name, texts) for name in ("torch.bfloat16", "torch.float32"))
    narrow["sets"][0]["models"][0]["name"] = "torch.float32"
    assert narrow == wide


def test_a_budget_shortens_the_blocks(parents, expert, texts):
    cuts = oblivion.scan(parents / "gpt2", expert, texts, budget=10_000).cuts
    assert {cut.last_layer - cut.first_layer for cut in cuts} == {0}
    assert max(cut.parameters for cut in cuts) <= 10_000
    with pytest.raises(InputError, match="fits the budget"):
        oblivion.scan(parents / "gpt2", expert, texts, budget=100)


def test_one_huge_token_does_not_decide_the_fit():
    x, want = torch.randn(2000, 8), torch.randn(5, 8)
    y = x @ want.T
    y[7] = 1e4
    ridge = Ridge(8, 5)
    ridge.add(x, y, outlier_weights(y))
    tiny.close(ridge.solve(), want, 0.01)


def test_a_readout_undoes_a_change_of_basis(parents, texts, tmp_path):
    donor, order = tf.AutoModelForCausalLM.from_pretrained(parents / "llama"), torch.randperm(24)
    donor.lm_head.weight.data = donor.lm_head.weight[:, order] * 3
    donor.model.norm.weight.data = donor.model.norm.weight[order] / 3
    donor.save_pretrained(tmp_path / "donor")
    tf.AutoTokenizer.from_pretrained(parents / "llama").save_pretrained(tmp_path / "donor")
    recipe = {"host": str(parents / "llama"), "seams": [tiny.seam("own", str(tmp_path / "donor"), 1, 3, 0)]}
    head_map = load_file(oblivion.fuse(recipe, tmp_path / "out", calibrate=texts) / HEAD_MAPS)["own"]
    assert torch.equal(head_map.argmax(0), order)
    assert head_map.max(0).values.mean() > 0.5  # the penalty shrinks it


def stepping(folder, rates):
    """A stitch's coordinates, and an Adam that steps in them."""
    model, ids = load(folder).requires_grad_(False), tiny.ids(4, 60)
    (seam,) = model.seams.values()
    seam.output_stitch.weight.normal_(std=0.01)  # as if it had been trained before
    (own,) = measure(model, [{"input_ids": ids, "labels": ids}], load_file(folder / HEAD_MAPS)).values()
    parts = [*own.stitch.requires_grad_().parameters(), own.gain, own.log_scale]
    optimizer = torch.optim.Adam([{"params": x, "lr": rate} for x, rate in zip(parts, rates, strict=True)])
    optimizer.register_step_pre_hook(own.enter)
    optimizer.register_step_post_hook(own.leave)
    return own, optimizer


def test_whitened_steps_equal_adam_on_a_reparametrised_stitch(calibrated):
    own, ours = stepping(calibrated, [0.01] * 4)
    weight, bias, gain, log = plain = [torch.zeros(shape, requires_grad=True) for shape in ((32, 56), (32,), (), ())]
    theirs, start = torch.optim.Adam(plain, lr=0.01), own.stitch.weight.detach().clone()

    def reparametrised(x):
        return x @ start.T + (x - own.mean) @ (log.exp() * weight @ own.whiten + gain * own.head_map).T + 10 * bias

    for _ in range(12):
        features = torch.randn(50, 56) + 1
        target = (features - own.mean) @ own.head_map.T * 0.05 + torch.randn(50, 32)
        for optimizer, output in ((ours, own.stitch(features)), (theirs, reparametrised(features))):
            optimizer.zero_grad()
            F.mse_loss(output, target).backward()
        with torch.no_grad():  # Adam gets both gradients without their sizes' drift
            weight.grad /= log.exp()
            log.grad /= (log.exp() * weight @ own.whiten).norm().clamp_min(1e-12)
            ours.step(), theirs.step(), log.clamp_(max=0)
    assert abs(gain) > 0.005 and log < -0.01
    tiny.close(own.stitch(features), reparametrised(features))


@pytest.mark.parametrize(("signal", "least", "most"), [(0, 0, 0.2), (5, 0.8, 1)])
def test_the_scale_shrinks_noise_and_keeps_signal(calibrated, signal, least, most):
    (own, optimizer), truth = stepping(calibrated, [0.01, 0, 0, 0.1]), torch.randn(56, 32) * signal
    for _ in range(60):
        optimizer.zero_grad()
        features = torch.randn(50, 56) + own.mean
        target = features @ own.start.T + (features - own.mean) @ truth + torch.randn(50, 32)
        F.mse_loss(own.stitch(features), target).backward()
        optimizer.step()
    assert least <= own.log_scale.exp() <= most


def test_a_calibrated_input_stitch_stays_frozen_unless_asked(calibrated, texts, tmp_path):
    name = "seams.llama.input_stitch.weight"
    for asked in (False, True):
        out = oblivion.train(calibrated, texts, tmp_path / str(asked), input_stitches=asked, **OPTIONS)
        assert torch.equal(weights(out)[name], weights(calibrated)[name]) != asked
        assert (out / HEAD_MAPS).exists()


def test_cached_block_outputs_change_nothing(calibrated, texts, tmp_path, monkeypatch):
    calls, read_block = [], Seam.read_block
    monkeypatch.setattr(Seam, "read_block", lambda *args, **kwargs: calls.append(1) or read_block(*args, **kwargs))
    cached = weights(oblivion.train(calibrated, texts, tmp_path / "cached", tokens=9000, seq_len=64))
    with_cache = len(calls)
    monkeypatch.setattr(training, "cache_first_block", lambda *args: nullcontext())
    tiny.close(cached, weights(oblivion.train(calibrated, texts, tmp_path / "plain", tokens=9000, seq_len=64)), 1e-3)
    assert with_cache < (len(calls) - with_cache) / 2


def test_controls_are_models_and_a_knowing_donor_beats_them(calibrated, texts, tmp_path):
    options, kinds = {"tokens": 12_000, "seq_len": 64}, (None, "no-donor", "random-donor")
    fusion, empty, random = (oblivion.train(calibrated, texts, tmp_path / str(x), control=x, **options) for x in kinds)
    unseen = (" ".join(f"the {n} thin tins make {n * m}." for m in range(2)) for n in range(48, 68))
    (tmp_path / "held_out.jsonl").write_text("".join(json.dumps({"text": line}) + "\n" for line in unseen))
    losses = [oblivion.eval(model, tmp_path / "held_out.jsonl")["loss"] for model in (fusion, empty, random)]
    assert losses[0] < min(losses[1:]) - 0.05

    block = [name for name in weights(fusion) if ".block." in name]
    assert weights(empty).keys() == weights(fusion).keys() - block
    assert not any(torch.equal(weights(random)[name], weights(fusion)[name]) for name in block)
    model, ids = tf.AutoModelForCausalLM.from_pretrained(empty, trust_remote_code=True), tiny.ids(2, 5)
    assert torch.equal(model.generate(ids, max_new_tokens=5), model.generate(ids, max_new_tokens=5, use_cache=False))
    assert "no layers" in str(oblivion.inspect(empty))
    with pytest.raises(InputError, match="has its donors"):
        oblivion.train(empty, texts, tmp_path / "again", control="no-donor")


def test_eval_gives_each_seams_share_its_cap_and_an_interval(texts, tmp_path):
    model, tokenizer = tiny.attention_only(), tiny.tokenizer()
    model.config.seams[0].max_relative_rms, model.config.seams[1].max_relative_rms = 1e-3, 1e3
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    rows = [torch.tensor([[*tokenizer(json.loads(line)["text"]).input_ids, 2]]) for line in texts.open()]
    counts = torch.tensor([row.shape[1] - 1.0 for row in rows])

    def losses(**gates):
        return torch.tensor([model(row, labels=row, gates=gates).loss.item() for row in rows])

    result = oblivion.eval(tmp_path, texts)
    assert [seam["capped"] for seam in result["seams"].values()] == [1, 0]
    for name, seam in result["seams"].items():
        rise = losses(**{name: 0.0}) - losses()
        share = (rise @ counts / counts.sum()).item()
        assert seam["share"] == pytest.approx(share, abs=1e-5)
        error = ((rise - share) * counts).norm().item() / counts.sum().item()  # of a ratio of sums
        assert seam["share_interval"] == pytest.approx([share - 1.96 * error, share + 1.96 * error], abs=0.3 * error)
