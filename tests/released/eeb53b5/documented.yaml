# What README.md and docs/ showed at this release. A program that uses only these keeps working.

# Each of these lines must parse.
commands:
  - scan HOST DONOR --data D --data E --column C --budget 50M --out best.yaml --device cpu --dtype float32
  - fuse RECIPE OUT --calibrate D --column C --device cpu --dtype float32
  - extract MODEL OUT --parent DIR
  - adopt SRC OUT
  - attach MODEL OUT --vision-encoder E --audio-encoder E --image-tokens 64
  - attach MODEL OUT --towers SPARK --no-audio
  - train MODEL --data D --data E --out DIR --column C --seq-len 512 --tokens 250000 --device cpu --dtype float32
  - train MODEL --data D --out DIR --lora --lora-rank 16 --epochs 2 --eval-data E --report-to tensorboard
  - train MODEL --data D --out DIR --full --learning-rate 1e-4 --shard
  - train MODEL --data D --out DIR --quantize 4bit --activation-checkpointing
  - train MODEL --data D --out DIR --control no-donor --no-anchor --input-stitches
  - eval MODEL --data D --data E --json --column C --seq-len 512 --gate 0.5 --parent DIR --device cpu --dtype float32
  - generate MODEL PROMPT --image F --video F --audio F --system S --top-p 0.9 --gate NAME=0.5 --device cpu --dtype float32
  - chat MODEL --system S --top-p 0.9 --gate 0.5 --device cpu --dtype float32
  - inspect MODEL --gpus 4x80GB --context 4096
  - place MODEL OUT --ranks 2 --data D --column C --device cpu --dtype float32
  - upgrade MODEL
  - card MODEL --data D --column C --prompt P --license mit --parent DIR --device cpu --dtype float32
  - publish MODEL name/model --public
  - app MODEL --space DIR --system S --gate 0.5 --device cpu --dtype float32
  - serve MODEL --host 127.0.0.1 --port 8000 --api-key K --max-requests 256 --gate 0.5 --device cpu --dtype float32

# Each of these calls must bind. The docs give every command a function of the same name.
calls:
  - scan(host, donor, data, column=, budget=, out=, device=, dtype=)
  - fuse(recipe, out, calibrate=, column=, device=, dtype=)
  - extract(model, out, parents=)
  - adopt(source, out)
  - attach(model, out, vision_encoder=, audio_encoder=, image_tokens=, towers=, vision=, audio=)
  - train(model, data, out, column=, seq_len=, tokens=, epochs=, eval_data=, report_to=, device=, dtype=)
  - train(model, data, out, lora=, lora_rank=, full=, learning_rate=, shard=, quantize=, activation_checkpointing=)
  - train(model, data, out, control=, anchor=, input_stitches=)
  - eval(model, data, column=, seq_len=, gates=, parents=, device=, dtype=)
  - generate(model, prompt, images=, videos=, audio=, system=, top_p=, gates=, device=, dtype=)
  - chat(model, system=, top_p=, gates=, device=, dtype=)
  - inspect(model, gpus=, context=)
  - place(model, out, ranks=, data=, column=, device=, dtype=)
  - place(model, out, ranks=, loads=)
  - upgrade(model)
  - card(model, data=, column=, prompts=, license=, parents=, device=, dtype=)
  - publish(model, repo_id, public=)
  - app(model, space=, system=, gates=, device=, dtype=)
  - serve(model, host=, port=, api_key=, max_requests=, gates=, device=, dtype=)
  - register()
  - freeze_pretrained(model)
  - BalanceExperts(rate=)
  - plan_placement(loads, ranks=)

# Each of these must be found under `oblivion`.
names:
  - __all__
  - __version__
  - InputError
  - MuseSparkForCausalLM.balance_vision
  - MuseSparkProcessor.collate
  - OblivionForCausalLM.fast_paths
  - Qwen3OmniForCausalLM
  - Rnj1ForCausalLM
  - Step3p5Config
  - Step3p5ForCausalLM
