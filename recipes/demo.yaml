# Small enough for a laptop. Host and donor differ in architecture, width and tokenizer.
host: distilbert/distilgpt2
seams:
  - name: smol
    donor: HuggingFaceTB/SmolLM2-135M-Instruct
    first_layer: 4  # both inclusive, counted from 0
    last_layer: 29
    after_layer: 3  # of the host
    bypass: true
    max_relative_rms: 2
