"""Serves fusions in vLLM, which finds this folder through an entry point. Nothing else imports it.

A fusion is a host model that also runs layers of other models, its donors. vLLM's own classes run both the host and the
donors' layers. Start at `register.py`, then `config.py` and `model.py`.
"""
