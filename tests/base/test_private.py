"""The private methods of Transformers that we override. A failure here means that one has moved upstream."""

import ast
import inspect
import re

import pytest
import transformers as tf
from processes import ROOT

from oblivion import base_private
from oblivion.fast.graphs import GraphDecoder
from oblivion.training.trainer import LeanTrainer

# The arguments that each override takes by position or by name.
ARGUMENTS = {
    "_get_dtype_plan": "dtype",
    "_resolve_parallel_plans": "distributed_config",
    "_can_set_experts_implementation": "",
    "_finalize_model_loading": "model load_config loading_info",
    "_sample": "input_ids generation_config",
    "_assisted_decoding": "input_ids",
    "_get_candidate_generator": "generation_config model_kwargs",
    "_get_static_cache_init_shape": "",
    "_maybe_prepare_encoder_kwargs_for_generation": "model_kwargs",
    "_expand_multimodal_outputs": "input_ids expand_size",
    "_validate_model_kwargs": "model_kwargs",
    "_expand_inputs_for_generation": "expand_size",
    "_prepare_position_ids_for_generation": "",
    "_update_model_kwargs_for_generation": "",
    "_prepare_static_cache": "",
    "_prepare_cache_for_generation": "generation_config model_kwargs",
    "_prefill": "input_ids generation_config model_kwargs",
    "_valid_auto_compile_criteria": "",
    "_clip_grad_norm": "",
    "_save_checkpoint": "model trial",
    "_load_from_checkpoint": "resume_from_checkpoint model",
    "_load_optimizer_and_scheduler": "checkpoint",
    "_load_rng_state": "checkpoint",
}
UPSTREAM = [*tf.PreTrainedModel.__mro__[:-1], *tf.GenerationMixin.__mro__[:-1], tf.Trainer]
OPEN = {"_init_weights", "_apply"}  # Transformers and PyTorch mean these to be overridden


def private(cls):
    return {name for name in vars(cls) if name[0] == "_" != name[1] and callable(getattr(cls, name))}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_upstream_still_has_the_method_and_calls_it(name):
    owner = next(cls for cls in UPSTREAM if name in vars(cls))
    wanted = ARGUMENTS[name].split()
    assert [x for x in inspect.signature(getattr(owner, name)).parameters if x in wanted] == wanted
    assert any(re.search(rf"[.\"]{name}\b", inspect.getsource(inspect.getmodule(cls))) for cls in UPSTREAM)


def test_every_override_is_listed_and_those_of_the_models_stand_together():
    theirs = set().union(*map(private, UPSTREAM)) - OPEN
    ours = [x for x in vars(base_private).values() if isinstance(x, type) and x.__module__ == base_private.__name__]
    assert set().union(*map(private, ours)) | (private(LeanTrainer) | private(GraphDecoder)) & theirs == set(ARGUMENTS)
    for path in set(ROOT.glob("*.py")) - {ROOT / "base_private.py"}:
        defined = {x.name for x in ast.walk(ast.parse(path.read_text())) if isinstance(x, ast.FunctionDef)}
        assert not defined & theirs, path
