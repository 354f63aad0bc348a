"""Hands saved models, as remote code, to TRL, PEFT, bitsandbytes and lm-evaluation-harness."""

import copy
import json
import math
import sys
import warnings
from pathlib import Path

sys.modules["oblivion"] = None

import bitsandbytes  # noqa: E402
import lm_eval  # noqa: E402
import torch  # noqa: E402
from datasets import Dataset  # noqa: E402
from lm_eval.tasks import TaskManager  # noqa: E402
from peft import LoraConfig, PeftModel  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig  # noqa: E402
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer  # noqa: E402

OPTIONS = {
    "use_cpu": True,
    "bf16": False,
    "max_steps": 2,
    "logging_steps": 1,
    "report_to": "none",
    "disable_tqdm": True,
}
IDS = torch.arange(30, 44)[None]


def without_balancing(trainer, step):
    logged = trainer.state.log_history[step]
    return logged["loss"] - trainer.router_aux_loss_coef * logged.get("aux_loss", 0)


def sft(folder, model, tokenizer):
    """LoRA, with any stitches trained beside it."""
    stitches = ["input_stitch", "output_stitch"] if hasattr(model, "seams") else None
    lora = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "o_proj"], modules_to_save=stitches)
    data = Dataset.from_list([{"input_ids": IDS[0].tolist()}])
    settings = SFTConfig("sft", learning_rate=0.01, **OPTIONS)
    trainer = SFTTrainer(
        copy.deepcopy(model), settings, train_dataset=data, processing_class=tokenizer, peft_config=lora
    )
    trainer.train()
    first = model(IDS, labels=IDS).loss.item()
    assert abs(without_balancing(trainer, 0) - first) < 1e-3
    trained = trainer.model.eval()(input_ids=IDS, labels=IDS)
    assert trained.loss < first - 0.01
    trainer.model.save_pretrained("adapter", save_embedding_layers=False)
    merged = PeftModel.from_pretrained(copy.deepcopy(model), "adapter").merge_and_unload()
    torch.testing.assert_close(merged(IDS).logits, trained.logits, atol=1e-3, rtol=1e-3)
    for name, weight in merged.state_dict().items():
        assert "stitch" not in name or not torch.equal(weight, model.state_dict()[name])


def dpo(folder, model, tokenizer):
    data = Dataset.from_list([{"prompt": "Which?", "chosen": " This one.", "rejected": " No."}])
    settings = DPOConfig("dpo", learning_rate=1e-3, **OPTIONS)
    trainer = DPOTrainer(
        copy.deepcopy(model), copy.deepcopy(model), settings, train_dataset=data, processing_class=tokenizer
    )
    trainer.train()
    first, second = trainer.state.log_history[:2]
    assert abs(first["logps/chosen"] - log_likelihood(model, tokenizer, "Which?", " This one.</s>")) < 1e-2
    assert second["loss"] < first["loss"] - 0.01 and abs(without_balancing(trainer, 0) - math.log(2)) < 1e-3


def quantized(folder, model, tokenizer):
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        small = type(model).from_pretrained(folder, quantization_config=config, device_map="cpu")
    assert any("stay unquantised" in str(x.message) for x in told) == any(".experts." in x for x in model.state_dict())
    packed = {name: module for name, module in small.named_modules() if isinstance(module, bitsandbytes.nn.Linear4bit)}
    assert not [name for name in packed if name.endswith(("stitch", ".gate", "lm_head"))]
    assert all(any(f"seams.{seam}." in name for name in packed) for seam in getattr(model, "seams", []))
    rounded = copy.deepcopy(model)
    for name, module in packed.items():
        rounded.get_submodule(name).weight.data = bitsandbytes.functional.dequantize_4bit(
            module.weight, module.weight.quant_state
        )
    torch.testing.assert_close(small.train()(IDS).logits, rounded(IDS).logits, atol=2e-3, rtol=2e-3)


def log_likelihood(model, tokenizer, prompt, ending):
    start, ids = len(tokenizer(prompt).input_ids), torch.tensor([tokenizer(prompt + ending).input_ids])
    return model(ids).logits[0, start - 1 : -1].log_softmax(-1).gather(-1, ids[0, start:, None]).sum().item()


def harness(folder, model, tokenizer):
    Path("tasks").mkdir(exist_ok=True)
    Path("tasks/rows.jsonl").write_text(json.dumps({"question": "Two and two?", "answer": "Four"}))
    task = {"task": "sums", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "tasks/rows.jsonl"}}}
    task |= {
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "question",
        "doc_to_target": " {{answer}}",
    }
    Path("tasks/sums.yaml").write_text(json.dumps(task | {"metric_list": [{"metric": "perplexity"}]}))
    arguments = f"pretrained={folder},trust_remote_code=True"
    tasks = TaskManager(include_path="tasks", include_defaults=False)
    scores = lm_eval.simple_evaluate("hf", arguments, ["sums"], device="cpu", task_manager=tasks, bootstrap_iters=0)
    want = -log_likelihood(model, tokenizer, "Two and two?", " Four")
    assert abs(math.log(scores["results"]["sums"]["perplexity,none"]) - want) < 1e-2


for folder in sys.argv[1:]:
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    for check in (sft, dpo, quantized, harness):
        check(folder, model, tokenizer)
        print("passed", Path(folder).name, check.__name__, flush=True)
