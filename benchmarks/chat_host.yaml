# A recipe for `donor_share.py --recipe`: layers of an older, weaker model, run inside a chat model.
host: HuggingFaceTB/SmolLM2-135M-Instruct
seams:
  - name: gpt2
    donor: openai-community/gpt2
    first_layer: 2
    last_layer: 11
    after_layer: 21
    bypass: true
    max_relative_rms: 2
