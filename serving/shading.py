"""A fusion's reply as HTML, with each token shaded by the parent that carried it and by what each seam did."""

from html import escape
from itertools import cycle, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from ..base_loss import IGNORED
from ..fusing.vote_fit import ballots_of
from .generator import Reply, TextGenerator

FULL_SHADE = 3.0  # nats
BLUE, ORANGE = "37,99,235", "234,88,12"
DONORS = ORANGE, "22,163,74", "147,51,234", "219,39,119"


def _whole(reply: Reply) -> tuple[dict[str, Any], Tensor]:
    """The inputs for the prompt and the reply together, and the new tokens."""
    new = reply.ids[0, reply.inputs["input_ids"].shape[1] :]
    types = {name: F.pad(x, (0, len(new))) for name, x in reply.inputs.items() if name.endswith("type_ids")}
    return reply.inputs | types | {"input_ids": reply.ids, "attention_mask": None}, new


@torch.no_grad()
def seam_effects(model: PreTrainedModel, reply: Reply, gates: dict[str, float]) -> dict[str, list[float]]:
    """For each seam that writes, how much it raised each new token's log-probability, against its gate at 0."""
    inputs, new = _whole(reply)

    def scores(gates: dict[str, float]) -> Tensor:
        logits = model(**inputs, gates=gates, use_cache=False, logits_to_keep=len(new) + 1).logits[0, :-1]
        return logits.float().log_softmax(-1).gather(-1, new[:, None].to(logits.device))[:, 0]

    writing = [seam.name for seam in model.config.seams if seam.after_layer is not None]
    given = scores(gates) if writing else torch.zeros(())
    return {name: (given - scores(gates | {name: 0.0})).tolist() for name in writing}


def carriers(model: PreTrainedModel, reply: Reply, gates: dict[str, float]) -> dict[str, Tensor]:
    """Each parent's part of each new token's probability, by seam, with "" for the host."""
    inputs, new = _whole(reply)
    labels = F.pad(new[None], (reply.ids.shape[1] - len(new), 0), value=IGNORED)
    pieces = [ballots for _, ballots in ballots_of(model, inputs | {"labels": labels}, gates=gates)]
    parts = {"": torch.ones(len(new))}
    for name in pieces[0] if pieces else ():
        ratio, weight = (torch.cat([piece[name][n] for piece in pieces])[:, 0].cpu() for n in (0, 1))
        parts = {other: (1 - weight) * part for other, part in parts.items()} | {name: weight * ratio}
    return {name: part / sum(parts.values()) for name, part in parts.items()}


def _span(text: str, colour: str, strength: float, title: str) -> str:
    style = f"background:rgba({colour},{0.6 * min(1, strength):.2f})"
    return f'<span title="{escape(title)}" style="{style}">{escape(text)}</span>'


def shaded(generator: TextGenerator, reply: Reply, gates: dict[str, float]) -> str:
    """One block for the votes, if there are any, and one for each seam that writes."""
    model, new, blocks = generator.model, _whole(reply)[1].tolist(), []
    starts = [new[:count] for count in range(len(new) + 1)]
    texts = [generator.tokenizer.decode(ids, skip_special_tokens=True).rstrip("\ufffd") for ids in starts]
    words = [after[len(before) :] for before, after in pairwise(texts)]
    if voters := [seam.name for seam in model.config.seams if seam.votes]:
        parts, colours = carriers(model, reply, gates), {"": BLUE} | dict(zip(voters, cycle(DONORS), strict=False))
        leads = [max((float(part[at]), name) for name, part in parts.items()) for at in range(len(new))]
        spans = [
            _span(x, colours[name], part, f"{name or 'host'}: {part:.0%}")
            for x, (part, name) in zip(words, leads, strict=True)
        ]
        key = " ".join(
            f'<mark style="background:rgba({x},0.5)">{escape(name or "host")}</mark>' for name, x in colours.items()
        )
        blocks.append((f"Which parent carried each word: {key}", spans))
    for name, effects in seam_effects(model, reply, gates).items():
        spans = [
            _span(word, ORANGE if x > 0 else BLUE, abs(x) / FULL_SHADE, f"{x:+.2f} nats")
            for word, x in zip(words, effects, strict=True)
        ]
        blocks.append((f"The seam {escape(name)} made orange words more likely, and blue ones less", spans))
    return (
        '<div id="shades">'
        + "".join(f"<p>{title}</p><pre>{''.join(spans)}</pre>" for title, spans in blocks)
        + "</div>"
    )
