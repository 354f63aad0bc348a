import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from transformers import DynamicCache, StaticCache, pipeline

NEW = 4 * tiny.WINDOW
CACHES = {
    "empty": lambda config: DynamicCache(),
    "dynamic": lambda config: DynamicCache(config=config),
    "static": lambda config: StaticCache(config, max_cache_len=48),
}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def decode(model, ids, new=NEW, **options):
    """The sequences, and the logits from which each new token was chosen."""
    options = {"eos_token_id": None, "output_logits": True, "return_dict_in_generate": True} | options
    if ids is not None:
        options.setdefault("attention_mask", torch.ones_like(ids))  # or a generated pad id would count as padding
    output = model.generate(ids, max_new_tokens=new, **options)
    return output.sequences, torch.stack(output.logits, dim=1)


def uncached(model, sequences, new=NEW):
    return model(sequences[:, :-1], use_cache=False).logits[:, -new:]


@pytest.mark.parametrize("pieces", [None, 3])
@pytest.mark.parametrize("cache", [None, "static"])
def test_cached_equals_uncached(model, cache, pieces):
    sequences, logits = decode(model, tiny.ids(2, 11), cache_implementation=cache, prefill_chunk_size=pieces)
    tiny.close(logits, uncached(model, sequences))


@pytest.mark.parametrize("kind", CACHES)
def test_a_callers_cache_takes_pieces_of_any_length(model, kind):
    ids, cache = tiny.ids(2, 30), CACHES[kind](model.config)
    logits = [model(piece, cache=cache).logits for piece in ids.split([1, 2, 1, 9, 1, 1, 5, 10], dim=1)]
    tiny.close(torch.cat(logits, dim=1), model(ids, use_cache=False).logits)


@pytest.mark.parametrize("kind", CACHES)
def test_a_cache_serves_a_second_turn(model, kind):
    cache = CACHES[kind](model.config)
    first, _ = decode(model, tiny.ids(1, 6), new=7, cache=cache)
    sequences, logits = decode(model, torch.cat([first, tiny.ids(1, 5, seed=1)], dim=1), cache=cache)
    assert cache.get_seq_length() == sequences.shape[1] - 1
    tiny.close(logits, uncached(model, sequences))


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"prefill_chunk_size": 2}], ids=str)
def test_a_left_padded_row_equals_the_row_alone(model, options):
    pads = torch.arange(tiny.WINDOW + 2)
    ids = tiny.ids(len(pads), 13)  # what lies under the mask is ordinary tokens
    mask = (torch.arange(13) >= pads[:, None]).long()
    sequences, logits = decode(model, ids, attention_mask=mask, **options)
    for row, pad in enumerate(pads):
        tiny.close(logits[[row]], uncached(model, sequences[[row], pad:]))


def test_beam_search_with_a_cache_equals_beam_search_without(model):
    options = {"num_beams": 3, "num_return_sequences": 2, "max_new_tokens": 10, "eos_token_id": None}
    options |= {"output_scores": True, "return_dict_in_generate": True}
    cached, plain = (model.generate(tiny.ids(2, 6), use_cache=flag, **options) for flag in (True, False))
    assert torch.equal(cached.sequences, plain.sequences)
    tiny.close(cached.sequences_scores, plain.sequences_scores)


def test_assisted_decoding_equals_greedy(model):
    tiny.needs_rollback(model)
    assistant = copy.deepcopy(model)  # nearly the same, so that some drafts pass and some roll back
    for weight in assistant.parameters():
        weight.add_(0.01 * torch.randn_like(weight))
    assistant.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0)
    ids = tiny.ids(1, 7)
    tiny.close(decode(model, ids, assistant_model=assistant), decode(model, ids))


def test_prompt_lookup_equals_greedy(model):
    tiny.needs_rollback(model)
    ids = tiny.ids(1, 5).repeat(1, 3)
    tiny.close(decode(model, ids, prompt_lookup_num_tokens=3), decode(model, ids))


def test_prompt_lookup_continues_from_a_cache(model):
    tiny.needs_rollback(model)
    ids = tiny.ids(1, 5).repeat(1, 3)
    tiny.close(decode(model, ids, prompt_lookup_num_tokens=3, cache=model(ids[:, :8]).cache), decode(model, ids))


def test_embeddings_can_stand_in_for_the_prompt(model):
    ids = tiny.ids(1, 7)
    embeddings = model.get_input_embeddings()(ids)
    tiny.close(decode(model, None, new=5, inputs_embeds=embeddings)[1], decode(model, ids, new=5)[1])


def test_threads_share_a_model(model):
    prompts = [tiny.ids(1, 5 + n, seed=n) for n in range(4)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda ids: decode(model, ids, new=4), prompts))
    tiny.close(together, [decode(model, ids, new=4) for ids in prompts])


def test_pipeline_continues_text(model, tmp_path):
    tokenizer = tiny.tokenizer()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    generator = pipeline("text-generation", model=str(tmp_path), trust_remote_code=True)
    (result,) = generator("Once upon", max_new_tokens=6, do_sample=False, return_tensors=True)
    expected = model.generate(**tokenizer("Once upon", return_tensors="pt"), max_new_tokens=6)
    assert result["generated_token_ids"] == expected[0].tolist()
