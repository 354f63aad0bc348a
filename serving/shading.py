"""Shows on the chat page where a fusion's reply came from, as HTML with a colour behind each token.

A fusion is a host model with donor models joined to it. For donors that vote, a token has the colour of the model that
gave it the most probability. For each seam that adds to the host's residual stream, a token is shaded by how much that
seam raised or lowered its probability.
"""

from html import escape
from itertools import cycle, pairwise
from pathlib import PureWindowsPath
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..base_loss import IGNORED
from ..configuration_oblivion import OblivionConfig
from ..fusing.vote_fit import label_ballots
from ..modeling_oblivion import OblivionForCausalLM
from .generator import GeneratedReply, TextGenerator

HOST = ""  # the host's key among the names of seams, none of which is empty
FULL_SHADE = 3.0  # the change in log-probability, in nats, that gets the strongest colour
MAX_OPACITY = 0.6
BLUE = "37,99,235"
ORANGE = "234,88,12"
GREEN = "22,163,74"
PURPLE = "147,51,234"
PINK = "219,39,119"
DONOR_COLOURS = (ORANGE, GREEN, PURPLE, PINK)


def shaded(generator: TextGenerator, reply: GeneratedReply, gates: dict[str, float]) -> str:
    """The reply, shaded once for the votes, if there are any, and once for each seam that writes."""
    model = generator.model
    words = _token_texts(generator.tokenizer, _new_ids(reply).tolist())
    labels = parent_labels(model.config)
    blocks = []
    if model.config.has_votes:
        blocks.append(_votes_block(list(model.votes), labels, vote_shares(model, reply, gates), words))
    for name, effects in seam_effects(model, reply, gates).items():
        blocks.append(_seam_block(labels[name], effects, words))
    return f'<div id="shades">{"".join(blocks)}</div>'


def parent_labels(config: OblivionConfig) -> dict[str, str]:
    """What the page calls the `HOST` and each seam's donor: the model's name, if the config has it, and its role."""
    labels = {HOST: _label(config.host, "the host")}
    for seam in config.seams:
        # A control stands in for its donor, and has none of that model's weights.
        labels[seam.name] = _label(None if seam.control else seam.donor, f"the donor {seam.name}")
    return labels


def _label(source: str | None, role: str) -> str:
    if not source:
        return role
    # The last part of a Hub id or of a path, with either kind of slash. Visitors need not see the server's folders.
    return f"{PureWindowsPath(source).name} ({role})"


@torch.no_grad()
def seam_effects(model: OblivionForCausalLM, reply: GeneratedReply, gates: dict[str, float]) -> dict[str, list[float]]:
    """For each seam that writes, how much it raised each new token's log-probability, against its gate at 0."""
    names = [seam.name for seam in model.config.seams if seam.writes]
    if not names:
        return {}
    inputs = _full_inputs(reply)
    new_ids = _new_ids(reply)

    def log_probs(gates: dict[str, float]) -> Tensor:
        logits = model(**inputs, gates=gates, use_cache=False, logits_to_keep=len(new_ids) + 1).logits[0, :-1]
        return logits.float().log_softmax(-1).gather(-1, new_ids[:, None].to(logits.device))[:, 0]

    with_all_seams = log_probs(gates)
    return {name: (with_all_seams - log_probs({**gates, name: 0.0})).tolist() for name in names}


def vote_shares(model: OblivionForCausalLM, reply: GeneratedReply, gates: dict[str, float]) -> dict[str, Tensor]:
    """For the `HOST` and for each donor that voted, its share of each new token's probability."""
    new_ids = _new_ids(reply)
    prompt_length = reply.ids.shape[1] - len(new_ids)
    labels = F.pad(new_ids[None], (prompt_length, 0), value=IGNORED)
    chunks = list(label_ballots(model, {**_full_inputs(reply), "labels": labels}, dict(gates)))
    voters = list(chunks[0].ballots) if chunks else []

    # Each vote in turn takes its weight from all that came before it.
    parts = {HOST: torch.ones(len(new_ids))}
    for name in voters:
        ratio = torch.cat([chunk.ballots[name].ratio for chunk in chunks])[:, 0].cpu()
        weight = torch.cat([chunk.ballots[name].weight for chunk in chunks])[:, 0].cpu()
        parts = {earlier: (1 - weight) * part for earlier, part in parts.items()}
        parts[name] = weight * ratio
    total = sum(parts.values())
    return {name: part / total for name, part in parts.items()}


def _new_ids(reply: GeneratedReply) -> Tensor:
    return reply.ids[0, reply.inputs["input_ids"].shape[1] :]


def _full_inputs(reply: GeneratedReply) -> dict[str, Any]:
    """The model's inputs for the prompt and the reply together."""
    inputs = {**reply.inputs, "input_ids": reply.ids, "attention_mask": None}
    for name in reply.inputs:
        if name.endswith("type_ids"):  # the reply is text, whose type is 0
            inputs[name] = F.pad(reply.inputs[name], (0, len(_new_ids(reply))))
    return inputs


def _token_texts(tokenizer: PreTrainedTokenizerBase, ids: list[int]) -> list[str]:
    """The text that each token adds. A character that takes several tokens goes to the last of them."""
    prefixes = [tokenizer.decode(ids[:count], skip_special_tokens=True) for count in range(len(ids) + 1)]
    prefixes = [text.rstrip("\N{REPLACEMENT CHARACTER}") for text in prefixes]
    return [longer[len(shorter) :] for shorter, longer in pairwise(prefixes)]


def _votes_block(voters: list[str], labels: dict[str, str], shares: dict[str, Tensor], words: list[str]) -> str:
    colours = {HOST: BLUE, **dict(zip(voters, cycle(DONOR_COLOURS), strict=False))}
    spans = []
    for index, word in enumerate(words):
        share, name = max((float(by_token[index]), name) for name, by_token in shares.items())
        spans.append(_span(word, colours[name], share, title=f"{labels[name]}: {share:.0%}"))
    key = [_mark(labels[name], colour) for name, colour in colours.items()]
    return _block(f"Each word has the colour of the model that backed it most: {' '.join(key)}", spans)


def _seam_block(label: str, effects: list[float], words: list[str]) -> str:
    spans = []
    for word, effect in zip(words, effects, strict=True):
        colour = ORANGE if effect > 0 else BLUE
        spans.append(_span(word, colour, abs(effect) / FULL_SHADE, title=f"{effect:+.2f} nats"))
    key = f"{_mark('more likely', ORANGE)} or {_mark('less likely', BLUE)}"
    return _block(f"Words that {escape(label)} made {key}:", spans)


def _mark(text: str, colour: str) -> str:
    return f'<mark style="background:rgba({colour},0.5)">{escape(text)}</mark>'


def _block(heading: str, spans: list[str]) -> str:
    return f"<p>{heading}</p><pre>{''.join(spans)}</pre>"


def _span(text: str, colour: str, strength: float, title: str) -> str:
    opacity = MAX_OPACITY * min(1, strength)
    return f'<span title="{escape(title)}" style="background:rgba({colour},{opacity:.2f})">{escape(text)}</span>'
