# The flagship, which the root config.json describes: layers of Qwen3.5 and Gemma 4, run inside Muse Glimmer.
host: meta-models/Muse-Glimmer-30B
seams:
  - name: qwen
    donor: Qwen/Qwen3.5-27B
    first_layer: 24
    last_layer: 39
    after_layer: 35
  - name: gemma
    donor: google/gemma-4-31B-it
    first_layer: 48
    last_layer: 59
    after_layer: 47
