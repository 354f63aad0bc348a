"""Models as people keep them: adapters, GGUF files and quantised checkpoints."""

import shutil

import gguf
import peft
import pytest
import tiny
import torch
import transformers as tf
from huggingface_hub.errors import EntryNotFoundError
from safetensors.torch import load_file, save_file

import oblivion
from oblivion import InputError
from oblivion.checkpoints.loading import load_model
from oblivion.checkpoints.parents import find_parent
from oblivion.checkpoints.source import Source


def adapted(base, **options):
    config = peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "up_proj"], "init_lora_weights": False} | options)
    return peft.get_peft_model(tf.AutoModelForCausalLM.from_pretrained(base), config).eval()


def logits(model):
    return model(tiny.ids(1, 9)).logits


def test_an_adapter_is_fused_and_found_again_under_its_own_name(parents, tmp_path):
    model = adapted(parents / "llama")
    model.save_pretrained(tmp_path / "tuned")
    tokenizer = tf.AutoTokenizer.from_pretrained(parents / "llama", chat_template="its own")
    tokenizer.save_pretrained(tmp_path / "tuned")
    recipe = {"host": str(tmp_path / "tuned"), "seams": [tiny.seam("gpt2", str(parents / "gpt2"), 1, 2, 1)]}
    fused = Source(oblivion.fuse(recipe, tmp_path / "fused"))
    tiny.close(logits(load_model(fused)), logits(model), 1e-4)
    assert (fused.config.host, fused.tokenizer().chat_template) == ("tuned", "its own")
    assert find_parent(fused, None).location == str(tmp_path / "tuned")


def test_an_adapter_from_the_hub_keeps_its_id_and_commit(parents, tmp_path, monkeypatch):
    def download(repo_id, filename, revision):
        assert repo_id == "org/tuned"
        if not (snapshot / filename).exists():
            raise EntryNotFoundError(filename)
        return snapshot / filename

    model, snapshot = adapted(parents / "llama"), tmp_path / "abc123"
    model.save_pretrained(snapshot)
    monkeypatch.setattr("oblivion.checkpoints.source.hf_hub_download", download)
    source = Source("org/tuned")
    assert (source.credit, source.location, source.revision) == ("org/tuned", "org/tuned", "abc123")
    tiny.close(logits(load_model(source)), logits(model), 1e-4)
    assert source.tokenizer().tokenize("the") == ["the"]  # its base's


def test_a_loaded_peft_model_is_merged_in_a_copy(parents):
    model = adapted(parents / "llama")
    want, source = logits(model), Source(model)
    tiny.close(logits(load_model(source, offload=False)), want, 1e-4)
    assert source.credit == "llama-adapted"
    with model.disable_adapter():
        tiny.close(logits(model), logits(tf.AutoModelForCausalLM.from_pretrained(parents / "llama")), 0)


def test_an_adapter_that_cannot_be_merged_whole_is_refused(parents, tmp_path):
    adapted(parents / "llama").save_pretrained(folder := tmp_path / "tuned")
    weights = load_file(file := folder / "adapter_model.safetensors")
    save_file({name.replace(".layers.1.", ".blocks.1."): tensor for name, tensor in weights.items()}, file)
    with pytest.raises(InputError, match=r"do not share.*\.1\."):
        Source(folder)
    for base, message in ((parents, "needs its base model"), (folder, "names itself"), ("", "names no base")):
        tiny.edit_json(folder / "adapter_config.json", base_model_name_or_path=str(base))
        with pytest.raises(InputError, match=message):
            Source(folder)
    file.rename(folder / "adapter_model.bin")
    with pytest.raises(InputError, match="Pickled"):
        Source(folder)
    prompts = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(InputError, match="cannot be merged"):
        Source(peft.get_peft_model(tiny.stock(tiny.llama()), prompts))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_on_a_tied_head_is_merged_rightly_or_refused(tmp_path):
    tiny.stock(tiny.llama(tie_word_embeddings=True)).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="ties the two"):
        Source(adapted(tmp_path, target_modules=["lm_head"], lora_alpha=64))
    model = adapted(tmp_path, modules_to_save=["lm_head"])
    with torch.no_grad():
        model.base_model.lm_head.modules_to_save["default"].weight.mul_(-1)
    tiny.close(logits(load_model(Source(model), offload=False)), logits(model), 1e-4)


def test_a_quantised_checkpoint_is_widened_or_refused_by_its_method(parents, tmp_path):
    config = tf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = tf.AutoModelForCausalLM.from_pretrained(parents / "llama", quantization_config=config, device_map="cpu")
    model.save_pretrained(tmp_path / "small")
    wide = Source(tmp_path / "small").widened()
    assert wide.credit == "small" and "quantization_config" not in wide.fields
    tiny.close(logits(load_model(wide)), logits(model.train()), 1e-3)
    tiny.edit_json(tmp_path / "small" / "config.json", quantization_config={"quant_method": "awq"})
    with pytest.raises(InputError, match="quantised with awq"):
        Source(tmp_path / "small").widened()


def test_a_checkpoint_in_fp8_is_widened_with_its_scales(tmp_path):
    model = tiny.stock(tiny.llama())
    model.save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight"):
            weights[name] = (weight.detach() * 4).to(torch.float8_e4m3fn)
            weights[f"{name}_scale_inv"] = torch.full([size // 4 for size in weight.shape], 0.25)
            weight.data = weights[name].float() / 4
    save_file({name: tensor.clone() for name, tensor in weights.items()}, tmp_path / "model.safetensors")
    tiny.edit_json(tmp_path / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [4, 4]})
    tiny.close(logits(load_model(Source(tmp_path).widened())), logits(model))


def write_gguf(model, tokenizer, path):
    """As llama.cpp's converter writes a Llama."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_name("tiny")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token in tokenizer.all_special_tokens else 1 for token in tokens])
    writer.add_token_merges(["t h"])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.state_dict().items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbouring dimensions
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_a_gguf_file_is_read_as_the_model_that_it_was_made_from(tmp_path):
    model, tokenizer = tiny.stock(tiny.llama()), tiny.tokenizer([("t", "h")])
    write_gguf(model, tokenizer, file := tmp_path / "tiny.gguf")
    source = Source(file)
    tiny.close(logits(load_model(source)), logits(model))
    assert source.tokenizer().tokenize("thin") == tokenizer.tokenize("thin")
    assert (source.credit, source.location) == ("tiny.gguf", str(file))
    with pytest.raises(InputError, match=r"holds GGUF files.*tiny\.gguf"):
        Source(tmp_path)
    shutil.copyfile(__file__, file)
    with pytest.raises(InputError, match="GGUF file that Transformers cannot read"):
        Source(file)
