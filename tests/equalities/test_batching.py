"""Continuous batching gives each request what `generate` gives it alone."""

import gc
import weakref

import pytest
import tiny
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from oblivion.base_private import RECURRENT_ROLLBACK

NEW = 10
RECURRENT = {"flagship"}
SETTINGS = {
    "as they come": {},
    # Prompts are read in pieces beside other requests' steps, and some lose their pages and start again.
    "crowded": {"page_size": 4, "num_blocks": 20, "max_batch_tokens": 11},
}


def prompts():
    long = tiny.ids(1, 30)[0].tolist()
    return [long, long[:17], *(tiny.ids(1, 30)[0, -n:].tolist() for n in (1, 2, 12, 13, 14))]


def assert_as_alone(model, prompts, **settings):
    config = GenerationConfig(max_new_tokens=NEW, eos_token_id=-1)
    options = ContinuousBatchingConfig(return_logprobs=True, **settings)
    results = model.generate_batch(prompts, config, options)
    for prompt, result in zip(prompts, results.values(), strict=True):
        assert result.error is None
        alone = model.generate(
            torch.tensor([prompt]),
            max_new_tokens=NEW,
            eos_token_id=None,
            output_logits=True,
            return_dict_in_generate=True,
        )
        assert result.generated_tokens == alone.sequences[0, len(prompt) :].tolist()
        tiny.close(torch.tensor(result.logprobs), torch.cat(alone.logits).log_softmax(-1).amax(-1), 1e-3)


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("name", sorted(tiny.MODELS.keys() - RECURRENT))
def test_a_batch_gives_the_same_tokens_and_log_probabilities(name, settings):
    assert_as_alone(tiny.MODELS[name](), prompts(), **SETTINGS[settings])


@pytest.mark.skipif(not RECURRENT_ROLLBACK, reason="this Transformers cannot share the keys of a sliding layer")
def test_a_closed_seam_and_layers_that_share_keys_take_no_pages():
    donor = tiny.gemma(num_kv_shared_layers=3)
    seams = tiny.seam("shut", tiny.llama(), 0, 1, 0, gate=0.0), tiny.seam("shares", donor, 1, 4, 1)
    assert_as_alone(tiny.fusion(tiny.gpt2(), *seams), prompts())


def test_a_recurrent_model_says_why_it_cannot_be_batched():
    with pytest.raises(ValueError, match=r"recurrent.*Use `generate`"):
        tiny.flagship().generate_batch(prompts(), max_new_tokens=2)


def test_a_manager_that_has_stopped_holds_no_pages():
    options = ContinuousBatchingConfig(num_blocks=4, max_batch_tokens=32)
    (manager := tiny.rnj1().init_continuous_batching(GenerationConfig(eos_token_id=-1), options)).start()
    manager.add_request([1, 2, 3], max_new_tokens=3)
    assert len(manager.get_result(timeout=60).generated_tokens) == 3
    (views,) = manager.model.runner.views.values()
    pages = weakref.ref(views.layers[0][0])
    del views
    manager.stop()
    gc.collect()
    assert pages() is None


def test_a_persistent_manager_is_kept_and_several_samples_differ():
    model, config = tiny.voting(), GenerationConfig(do_sample=True, num_return_sequences=3, max_new_tokens=NEW)
    results = model.generate_batch(prompts()[:1], config, persistent_manager=True)
    assert len({tuple(x.generated_tokens) for x in results.values()}) == 3
    assert model.init_continuous_batching() is model.init_continuous_batching()
    model.destroy_cached_continuous_batching_manager()
