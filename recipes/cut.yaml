# A cut that is small enough for a laptop: a range of the donor's layers runs inside the host.
# The two models differ in architecture, width and tokenizer. examples/cut.py trains it.
host: distilbert/distilgpt2
seams:
  - name: smol
    donor: HuggingFaceTB/SmolLM2-135M-Instruct
    first_layer: 4  # of the donor, counted from 0
    last_layer: 29  # included
    after_layer: 3  # of the host
    bypass: true  # the map back into the host also reads the host's own hidden state
    max_relative_rms: 2  # what is added may be up to twice as large as that hidden state
