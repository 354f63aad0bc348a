"""`vllm serve FOLDER`, in processes of its own."""

import base64
import io
import sys
from pathlib import Path

import omni
import openai
import pytest
import tiny
import torch
from engine import TOLERANCE, log_probabilities
from PIL import Image
from processes import free_port, listening


@pytest.mark.parametrize(("name", "ranks"), [("voting", 1), ("flagship", 2), ("voting", 2)])
def test_a_chat_about_a_picture(name, ranks, tmp_path):
    """The folder's own code is never run. The flags only keep the server small, and to this machine."""
    model, folder, port = tiny.MODELS[name](), tiny.save(name, tmp_path), free_port()
    for file in folder.glob("*.py"):
        file.write_text("raise RuntimeError")
    picture = omni.picture_file(omni.pixels(56, 84))
    part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(picture).decode()}"}}
    messages = [{"role": "user", "content": [part, {"type": "text", "text": "What is this?"}]}]
    command = [Path(sys.executable).with_name("vllm"), "serve", folder, "--host", "127.0.0.1", "--port", port]
    command += ["--kv-cache-memory-bytes", 2**26, "--max-model-len", 512, "--dtype", "float32", "-tp", ranks]
    with listening(*command, port=port, VLLM_ENABLE_V1_MULTIPROCESSING="1") as address:
        reply = openai.OpenAI(base_url=f"{address}/v1", api_key="none").chat.completions.create(
            model=str(folder),
            messages=messages,
            temperature=0,
            max_tokens=8,
            logprobs=True,
            extra_body={"return_token_ids": True},
        )
    said = reply.choices[0]
    media = tiny.glimmer_processor().image_processor(Image.open(io.BytesIO(picture)), return_tensors="pt")
    ours = log_probabilities(model, reply.prompt_token_ids, said.token_ids, **media).max(-1)
    assert said.token_ids == ours.indices.tolist()
    print("largest", (torch.tensor([x.logprob for x in said.logprobs.content]) - ours.values).abs().max())
    tiny.close(torch.tensor([x.logprob for x in said.logprobs.content]), ours.values, TOLERANCE)
