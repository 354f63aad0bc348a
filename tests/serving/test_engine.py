"""Jobs draw what a plain loop draws, alone and in a crowd. On a GPU that covers graphs and late tokens."""

import asyncio
from contextlib import closing

import pytest
import tiny
import torch
from transformers import GenerationConfig

from oblivion.serving.engine import Engine
from oblivion.serving.job import Job
from oblivion.serving.sampling import Sampling

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NEW, WARM = 20, {"do_sample": True, "temperature": 1.5, "top_k": 0}


def run(engine, asks):
    async def events(prompt, sampling):
        with engine.running(job := Job(prompt, sampling)):
            said = [await job.events.get()]
            while isinstance(said[-1], tuple):
                said.append(await job.events.get())
        return [token.id for token in said[:-1]], said[-1]

    async def together():
        return await asyncio.gather(*(events(*ask) for ask in asks))

    return asyncio.run(together())


@torch.no_grad()
def plainly(model, prompt, sampling):
    made, generator = [], torch.Generator(DEVICE).manual_seed(sampling.seed)
    for _ in range(NEW):
        logits = model(torch.tensor([prompt + made], device=DEVICE)).logits[0, -1]
        for id, bias in sampling.logit_bias.items():
            logits[id] += bias
        chances = (logits / 1.5).softmax(-1)
        made.append(int(chances.multinomial(1, generator=generator) if sampling.do_sample else logits.argmax()))
    return made


def test_each_job_has_its_own_random_numbers_and_stops_at_its_own_end():
    model, ids = tiny.voting().to(DEVICE), tiny.ids(1, 30)[0].tolist()
    asks = [
        (ids[n:], Sampling(NEW, seed=n, logit_bias={7: 3.0} if n % 2 else {}, **(WARM if n % 3 else {})))
        for n in range(9)
    ]
    whole = [plainly(model, *ask) for ask in asks]
    end = whole[1][12]
    want = [(x[: x.index(end) + 1], "stop") if end in x else (x, "length") for x in whole]
    with closing(Engine(model, GenerationConfig(eos_token_id=end))) as engine:
        assert [run(engine, [ask])[0] for ask in asks[:3]] == want[:3]
        assert run(engine, asks) == want


@pytest.mark.parametrize("count", [1, 3])
def test_probabilities_that_are_not_numbers_are_an_error(count):
    model = tiny.rnj1().to(DEVICE)
    model.model.norm.weight.data.fill_(torch.nan)
    with closing(Engine(model, GenerationConfig())) as engine:
        for made, why in run(engine, [([1, 2], Sampling(NEW, **WARM))] * count):
            assert (made, str(why)) == ([], "The model's probabilities are not numbers.")


def test_warming_up_captures_the_graphs_of_a_crowd_and_changes_no_reply(captures, capsys):
    model = tiny.fusion(tiny.llama(), {"name": "v", "donor_config": tiny.llama()}, head={}).to(DEVICE)
    asks = [([number] * 12, Sampling(NEW, seed=0)) for number in range(3, 12)]
    with closing(Engine(model, GenerationConfig())) as engine:
        engine.warm_up()
        captured = len(captures)
        assert captured == 1 + 7  # that of `generate`, and those for 1 to 64 rows
        assert run(engine, asks) == [(plainly(model, *ask), "length") for ask in asks]
    assert len(captures) == captured
    assert "failed" not in capsys.readouterr().err


def test_a_warm_up_that_fails_leaves_a_working_batch(monkeypatch, capsys):
    model = tiny.rnj1().to(DEVICE)
    asks = [([number] * 12, Sampling(NEW, seed=0)) for number in range(3, 6)]
    with closing(Engine(model, GenerationConfig())) as engine:
        with monkeypatch.context() as patch:
            patch.setattr("oblivion.integrations.batching._group_spans", None)
            engine.warm_up()
        assert "Warming up has failed" in capsys.readouterr().err
        assert engine.manager is not None
        assert run(engine, asks) == [(plainly(model, *ask), "length") for ask in asks]
