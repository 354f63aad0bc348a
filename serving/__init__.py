"""Answering prompts: on the terminal, over HTTP and on a page."""
