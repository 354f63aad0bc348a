dtype: float32
host: gpt2
seams:
- after_layer: 1
  bypass: true
  donor: llama
  first_layer: 1
  gate: 0.8
  last_layer: 2
  max_relative_rms: 2
  name: llama
