"""Fusions in vLLM, which finds this folder through an entry point. Nothing else imports it."""
