# What `make demo` builds: a small model that sees (the host), and a larger text model (the donor).
# The entry names no layers, so the whole donor votes: its prediction for each token is mixed with the host's.
host: HuggingFaceTB/SmolVLM-256M-Instruct
seams:
  - name: smol
    donor: HuggingFaceTB/SmolLM2-360M-Instruct
