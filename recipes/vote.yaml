# A host that sees, and a whole donor that knows more. `make demo` fits it.
host: HuggingFaceTB/SmolVLM-256M-Instruct
seams:
  - name: smol
    donor: HuggingFaceTB/SmolLM2-360M-Instruct
