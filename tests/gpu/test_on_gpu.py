import pytest
import tiny
import torch

import oblivion


@pytest.mark.parametrize("cache", [None, "offloaded", "static"])
@torch.no_grad()
def test_decoding_equals_the_cpu(model, cache):
    ids, options = tiny.ids(2, 9), {"max_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True}
    output = model.cuda().generate(ids.cuda(), cache_implementation=cache, disable_compile=True, **options)
    got = torch.stack(output.logits, dim=1).cpu()
    tiny.close(got, model.cpu()(output.sequences[:, :-1].cpu()).logits[:, 8:], 2e-3)


def test_the_commands_use_the_gpu(recipe, corpus, tmp_path):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    fused = oblivion.fuse(recipe | {"dtype": "bfloat16"}, tmp_path / "fused", calibrate=corpus)
    trained = oblivion.train(fused, corpus, tmp_path / "trained", tokens=4000)
    scores = oblivion.eval(trained, corpus)
    assert scores["loss"] < scores["host_loss"] - 0.3
    assert oblivion.generate(trained, "the", max_new_tokens=8)
    assert torch.cuda.max_memory_allocated() > before
