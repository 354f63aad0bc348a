"""Loads each saved model with no Oblivion package and no optional kernels, saves it, and loads that too."""

import sys
from pathlib import Path

for absent in ("oblivion", "flash_attn", "fla", "triton"):
    sys.modules[absent] = None

import torch  # noqa: E402
from safetensors.torch import load_file  # noqa: E402
from transformers import AutoModelForCausalLM  # noqa: E402

root = Path(sys.argv[1])
for name in sys.argv[2:]:
    expected = load_file(root / f"{name}.safetensors")
    for source in (root / name, f"someone/{name}", root / f"{name}_again"):
        model = AutoModelForCausalLM.from_pretrained(source, trust_remote_code=True)
        assert type(model).__module__.startswith("transformers_modules")
        torch.testing.assert_close(model(expected["ids"]).logits, expected["logits"], atol=1e-5, rtol=1e-5)
        made = model.generate(expected["ids"], max_new_tokens=2)
        if source == f"someone/{name}":
            model.save_pretrained(root / f"{name}_again")
    if name != "flagship":  # which is recurrent
        (batched,) = model.generate_batch(expected["ids"].tolist(), max_new_tokens=2).values()
        assert batched.prompt_ids + batched.generated_tokens == made[0].tolist()
    print("loaded", name)
