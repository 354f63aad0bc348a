import copy
import json

import omni
import pytest
import tiny
import torch

import oblivion


@pytest.mark.parametrize("cache", [None, "offloaded", "static"])
@torch.no_grad()
def test_decoding_equals_the_cpu(model, cache):
    ids, options = tiny.ids(2, 9), {"max_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True}
    output = model.cuda().generate(ids.cuda(), cache_implementation=cache, disable_compile=True, **options)
    got = torch.stack(output.logits, dim=1).cpu()
    tiny.close(got, model.cpu()(output.sequences[:, :-1].cpu()).logits[:, 8:], 2e-3)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-3), (torch.bfloat16, 0.3)])
@torch.no_grad()
def test_a_donor_that_reads_text_decodes_as_on_the_cpu(parents, dtype, tolerance, tmp_path):
    recipe = {"host": parents / "gpt2", "seams": [{"name": "v", "donor": parents / "llama"}]}
    model = oblivion.OblivionForCausalLM.from_pretrained(oblivion.fuse(recipe, tmp_path / "fused"))
    assert model.config.reads_text
    ids = tiny.tokenizer()(["the thin th", "in the tin "], return_tensors="pt").input_ids
    options = {"max_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    output = copy.deepcopy(model).to("cuda", dtype).generate(ids.cuda(), **options)
    got = torch.stack(output.logits, dim=1).float().cpu()
    tiny.close(got, model(output.sequences[:, :-1].cpu()).logits[:, 10:], tolerance)


def test_the_commands_use_the_gpu(recipe, corpus, tmp_path):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    fused = oblivion.fuse(recipe | {"dtype": "bfloat16"}, tmp_path / "fused", calibrate=corpus)
    trained = oblivion.train(fused, corpus, tmp_path / "trained", tokens=4000)
    scores = oblivion.eval(trained, corpus)
    assert scores["loss"] < scores["host_loss"] - 0.3
    assert oblivion.generate(trained, "the", max_new_tokens=8)
    assert torch.cuda.max_memory_allocated() > before
    (tmp_path / "longer.txt").write_text(corpus.read_text() * 4)
    assert oblivion.scan(recipe["host"], recipe["seams"][0]["donor"], tmp_path / "longer.txt").choices["vote"].voter
    host = recipe["host"]  # a copy of it that has learnt the text has something to offer, so cuts are tried
    taught = oblivion.train(host, corpus, tmp_path / "taught", tokens=14_000, learning_rate=0.02, full=True)
    assert oblivion.scan(host, taught, tmp_path / "longer.txt", budget=25_000).cuts


@torch.no_grad()
def test_a_model_split_between_the_gpu_and_the_cpu_equals_the_cpu(model, tmp_path):
    model.save_pretrained(tmp_path)
    memory = {0: model.get_memory_footprint() * 3 // 4, "cpu": "1GB"}
    split = type(model).from_pretrained(tmp_path, device_map="auto", max_memory=memory)
    assert set(split.hf_device_map.values()) == {0, "cpu"}
    inputs = {"input_ids": tiny.ids(2, 9)}
    if "audio" in model.input_modalities:
        pytest.importorskip("av")
    if "image" in model.input_modalities:
        processor = omni.processor_for(model) if "audio" in model.input_modalities else tiny.glimmer_processor()
        inputs = processor(text=f"see {processor.image_token} now", images=omni.pixels(56, 84), return_tensors="pt")
    placed = {name: x.cuda() for name, x in inputs.items()}
    tiny.close(split(**placed).logits.cpu(), model(**inputs).logits, 5e-3)
    assert torch.equal(split.generate(**placed, max_new_tokens=9).cpu(), model.generate(**inputs, max_new_tokens=9))


@pytest.mark.parametrize("options", [{"lora": True}, {"quantize": "4bit"}, {"quantize": "8bit", "lora": True}], ids=str)
def test_lora_and_quantised_runs_learn(options, parents, corpus, tmp_path):
    if "quantize" in options:
        pytest.importorskip("bitsandbytes")
    recipe = {"host": parents / "llama", "seams": [tiny.seam("a", parents / "mixtral", 1, 2, 1)], "dtype": "bfloat16"}
    fused = oblivion.fuse(recipe, tmp_path / "fused")
    trained = oblivion.train(fused, corpus, tmp_path / "trained", tokens=4000, seq_len=64, **options)
    assert oblivion.eval(trained, corpus)["loss"] < oblivion.eval(fused, corpus)["loss"] - 0.3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_student_learns_what_only_the_donor_knew(parents, dtype, tmp_path):
    pytest.importorskip("peft")
    questions = [{"role": "user", "content": f"say {n}"} for n in range(52)]
    chats = [{"messages": [question, {"role": "assistant", "content": "we swam"}]} for question in questions]
    donor = oblivion.train(parents / "llama", chats, tmp_path / "donor", epochs=8, packing=False, learning_rate=0.01)
    recipe = {"host": parents / "gpt2", "seams": [{"name": "v", "donor": donor, "weight": 0.9}], "dtype": dtype}
    fused = oblivion.fuse(recipe, tmp_path / "fused")
    prompts = [{"messages": [question]} for question in questions[:40]]
    options = {"eval_data": chats[40:], "epochs": 8, "learning_rate": 0.01, "max_new_tokens": 12}
    student = oblivion.distill(fused, tmp_path / "plain", data=prompts, **options)
    result = json.loads((student / "training/eval.json").read_text())
    bits = {model["role"]: model["bits_per_byte"] for model in result["models"]}
    assert bits["student"] < (bits["host"] + bits["fusion"]) / 2
