host: ../llama
encoders:
  image_tokens: 4
  weights: projectors.safetensors
  audio: ../whisper
  vision: ../vit
seams: []
