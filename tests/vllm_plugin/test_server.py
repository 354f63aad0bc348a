"""`vllm serve FOLDER`, in processes of its own."""

import base64
import sys
from pathlib import Path

import omni
import openai
import pytest
import tiny
import torch
from engine import PICTURE, log_probabilities, near, saved
from processes import free_port, listening


def votes_and_experts():
    voting = tiny.voting().config
    return tiny.fusion(voting.host_config, *voting.seams, tiny.seam("experts", tiny.mixtral(), 1, 2, 0))


@pytest.mark.parametrize(
    ("build", "flags"),
    [(tiny.voting, "-dp 2"), (tiny.flagship, ""), (tiny.flagship, "-tp 2"), (votes_and_experts, "-tp 2")],
)
def test_a_chat_about_a_picture(build, flags, tmp_path):
    """The folder's own code is never run. The other flags only keep the server small, and to this machine."""
    model, processor, port = build(), tiny.glimmer_processor(), free_port()
    processor.chat_template = omni.muse_processor().chat_template
    folder = saved(model, tmp_path, processor)
    for file in folder.glob("*.py"):
        file.write_text("raise RuntimeError")
    picture = omni.picture_file(PICTURE)
    part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(picture).decode()}"}}
    messages = [{"role": "user", "content": [part, {"type": "text", "text": "What is this?"}]}]
    command = [Path(sys.executable).with_name("vllm"), "serve", folder, "--host", "127.0.0.1", "--port", port]
    command += ["--kv-cache-memory-bytes", 2**26, "--max-model-len", 512, "--dtype", "float32", *flags.split()]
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
    media = processor.image_processor(PICTURE, return_tensors="pt")
    ours = log_probabilities(model, reply.prompt_token_ids, said.token_ids, **media).max(-1)
    assert said.token_ids == ours.indices.tolist()
    near((torch.tensor([x.logprob for x in said.logprobs.content]) - ours.values).abs())
