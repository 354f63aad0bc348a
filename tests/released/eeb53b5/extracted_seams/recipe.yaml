host: ../gpt2
dtype: bfloat16
seams:
- name: voter
  donor: ../llama
  weights: voter.safetensors
- name: llama
  donor: ../llama
  first_layer: 1
  last_layer: 2
  after_layer: 1
  learned_gate: true
  gate: 0.8
  max_relative_rms: 2.0
  bypass: true
  weights: llama.safetensors
- name: writer
  donor: ../llama
  after_layer: -1
  stitch_width: 12
  learned_gate: true
  weights: writer.safetensors
