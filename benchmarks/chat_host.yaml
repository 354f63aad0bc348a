# The second pair of donor_share.py: a chat model as host, and an older, weaker donor.
host: HuggingFaceTB/SmolLM2-135M-Instruct
seams:
  - name: gpt2
    donor: openai-community/gpt2
    first_layer: 2
    last_layer: 11
    after_layer: 21
    bypass: true
    max_relative_rms: 2
