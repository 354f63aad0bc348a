"""The `oblivion` command, which takes each step a row at a time, with a Llama that averages over its own labels."""

from transformers import LlamaForCausalLM

from oblivion.cli.main import main
from oblivion.training.batches import Batches

LlamaForCausalLM.accepts_loss_kwargs = False  # as in Gemma 3 and Qwen-VL
Batches.rows_at_once = lambda self, longest: 1
main()
