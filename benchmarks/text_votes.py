"""How well a donor that reads its own tokens comes through a vote: bits per byte of replies, beside both parents.

    python benchmarks/text_votes.py HOST DONOR --data FOLDER

FOLDER holds gsm8k/test.jsonl, mbpp/mbpp.jsonl, instructions/self_instruct_user_oriented.jsonl and mgsm/mgsm_*.tsv, as
their authors publish them. Nothing is fitted. Ends of turns are not scored, since they spell no bytes.
"""

import argparse
import json
import math
import tempfile
from collections import Counter
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import oblivion
from oblivion.oblivion_vote import cast_ballots

MAX_REPLY_CHARACTERS = 600


def read_rows(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def translations(folder, language, name):
    def questions(code):
        lines = (folder / f"mgsm/mgsm_{code}.tsv").read_text(encoding="utf-8").splitlines()
        return [line.split("\t")[0] for line in lines]

    pairs = zip(questions("en"), questions(language), strict=True)
    return [(f"Translate into {name}:\n{english}", translated) for english, translated in pairs]


def reply_sets(folder):
    """Questions with their replies, by the kind of text."""
    code = []
    for row in read_rows(folder / "mbpp/mbpp.jsonl")[10:510]:  # its test set
        source = row["code"].replace("\r", "").replace("\t", "    ")
        code.append((row["text"], f"```python\n{source}\n```"))
    chat = []
    for row in read_rows(folder / "instructions/self_instruct_user_oriented.jsonl"):
        instance = row["instances"][0]
        chat.append((f"{row['instruction']}\n\n{instance['input']}".strip(), instance["output"]))
    return {
        "maths": [(row["question"], row["answer"]) for row in read_rows(folder / "gsm8k/test.jsonl")],
        "code": code,
        "chat": chat,
        "German": translations(folder, "de", "German"),
        "Chinese": translations(folder, "zh", "Chinese"),
    }


def tokenize(tokenizer, question, reply):
    """The ids of the whole conversation, and those of the reply as a column."""
    messages = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    targets = tokenizer(reply, add_special_tokens=False).input_ids
    return torch.tensor([prompt + targets[:-1]]), torch.tensor(targets)[:, None]


def fusion_nats(model, tokenizer, question, reply):
    """The reply's loss under the host, the vote at a weight of 1, and the even mix, all from one pass."""
    ids, targets = tokenize(tokenizer, question, reply)
    inputs = model.base_model(ids, use_cache=False).vote_inputs.map(lambda tensor: tensor[0, -len(targets) :])
    logits = model.host_logits(inputs.host_states)
    host = logits.softmax(-1).gather(1, targets)
    voted = host * cast_ballots(model.votes, logits, inputs)["donor"].ratio.gather(1, targets)
    probabilities = {"host": host, "weight 1": voted, "even mix": (host + voted) / 2}
    return {name: -values.log().sum().item() for name, values in probabilities.items()}


def alone_nats(model, tokenizer, question, reply):
    ids, targets = tokenize(tokenizer, question, reply)
    return -model(ids, logits_to_keep=len(targets)).logits[0].log_softmax(-1).gather(1, targets).sum().item()


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("host")
    parser.add_argument("donor")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--rows", type=int, default=8, help="Replies of each kind.")
    parser.add_argument("--reads", choices=["text", "tokens"], default="text")
    parser.add_argument("--donor-alone", action="store_true", help="Also score the donor by itself.")
    arguments = parser.parse_args()

    recipe = {"host": arguments.host, "seams": [{"name": "donor", "donor": arguments.donor, "reads": arguments.reads}]}
    with tempfile.TemporaryDirectory() as scratch:
        fused = oblivion.fuse(recipe, Path(scratch, "fused"))
        model = oblivion.OblivionForCausalLM.from_pretrained(fused, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(arguments.host)
    if arguments.donor_alone:
        donor = AutoModelForCausalLM.from_pretrained(arguments.donor, dtype=torch.float32)
        donor_tokenizer = AutoTokenizer.from_pretrained(arguments.donor)

    for kind, pairs in reply_sets(arguments.data).items():
        nats = Counter()
        text_bytes = 0
        for question, whole_reply in pairs[: arguments.rows]:
            reply = whole_reply[:MAX_REPLY_CHARACTERS]
            text_bytes += len(reply.encode())
            nats.update(fusion_nats(model, tokenizer, question, reply))
            if arguments.donor_alone:
                nats["donor"] += alone_nats(donor, donor_tokenizer, question, reply)
        figures = {name: round(total / math.log(2) / text_bytes, 3) for name, total in nats.items()}
        print(json.dumps({"replies": kind, "bytes": text_bytes, **figures}), flush=True)


if __name__ == "__main__":
    main()
