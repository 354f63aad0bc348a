# What `make demo` builds: a small model that sees (the host), and a model of another family that reasons (the donor).
# The entry names no layers, so the whole donor votes: its prediction for each token is mixed with the host's.
host: HuggingFaceTB/SmolVLM-256M-Instruct
seams:
  - name: granite
    donor: ibm-granite/granite-4.0-350m
