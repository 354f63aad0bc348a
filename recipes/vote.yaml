# A vote between two models of one family. They cut text into the same tokens, so the donor reads the host's.
host: HuggingFaceTB/SmolVLM-256M-Instruct
seams:
  - name: smol
    donor: HuggingFaceTB/SmolLM2-360M-Instruct
