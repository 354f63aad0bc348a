"""`eval` from end to end, on a host that has learnt some answers by heart and a donor that has learnt none."""

import json
import math
import shutil

import pytest
import tiny
import torch
import transformers as tf
import yaml
from PIL import Image

import oblivion
from oblivion.base_errors import InputError
from oblivion.evaluating import runner
from oblivion.evaluating.decoding import Continuation, Decoder, ReplyRequest
from oblivion.evaluating.results import describe

TOOL_TEMPLATE = (
    "<s>{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}<|turn|>{{ m.role[0] }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<c>{{ call.function | tojson }}</c>{% endfor %}</s>{% endfor %}"
    "{{ '<|turn|>a\n' if add_generation_prompt }}"
)
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}]
SUMS = [{"question": "2+2", "answer": "So\n#### 4.0"}, {"question": "sky", "answer": "Blue"}]
CHOICES = [{"question": f"{n} is", "choices": ["odd", "even", "no"], "answer": "BA"[n % 2]} for n in range(12)]
TEXTS = [{"text": f"the {n} things"} for n in range(12)]


def chat(question, reply):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": "", **reply}]


def call(x):
    calls = [{"type": "function", "function": {"name": "f", "arguments": {"x": x}}}]
    return {"messages": chat("go", {"tool_calls": calls}), "tools": TOOLS}


def write(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def vote(host, donor, out):
    return oblivion.fuse({"host": str(host), "seams": [{"name": "v", "donor": str(donor)}]}, out)


def by_role(eval_set):
    return {model["role"]: model for model in eval_set["models"]}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("compared")
    torch.manual_seed(0)
    tokenizer = tiny.tokenizer(chat_template=TOOL_TEMPLATE)
    texts = [tokenizer.apply_chat_template(call(1)["messages"], tools=TOOLS, tokenize=False)]
    for question, reply in [("2+2", "It is 4."), ("sky", "Red")]:
        texts.append(tokenizer.apply_chat_template(chat(question, {"content": reply}), tokenize=False))
    ids = tokenizer(texts, padding=True, return_tensors="pt").input_ids
    host = tf.AutoModelForCausalLM.from_config(tiny.llama(num_hidden_layers=2, hidden_size=32))
    optimizer = torch.optim.Adam(host.parameters(), lr=0.01)
    for _ in range(120):
        host(ids, labels=ids.masked_fill(ids == 0, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    for part in (host, tokenizer):
        part.save_pretrained(root / "host")
    for part in (tiny.stock(tiny.llama(num_hidden_layers=2)), tiny.tokenizer([("t", "h"), ("e", "v")])):
        part.save_pretrained(root / "donor")
    vote(root / "host", root / "donor", root / "fused")
    return root


@pytest.fixture
def loads(monkeypatch):
    """The names of the models that are loaded."""
    names, load = [], runner.load_model
    monkeypatch.setattr(runner, "load_model", lambda x, **options: names.append(x.credit) or load(x, **options))
    return names


def test_each_kind_of_question_is_graded_and_each_file_is_a_set(root, tmp_path, command):
    files = {"sums": SUMS, "choices": CHOICES, "calls": [call(1), call(2), {"messages": chat("hi", {"content": "ho"})}]}
    options = [word for name, rows in files.items() for word in ("--data", write(tmp_path / f"{name}.jsonl", rows))]
    options += ["--samples", tmp_path / "out.jsonl", "--max-new-tokens", 50, "--json"]
    result = json.loads(command("eval", root / "fused", *options))
    assert [x["name"] for x in result["sets"]] == [f"{name}.jsonl" for name in files]
    sums, choices, calls = map(by_role, result["sets"])
    samples = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]

    assert sums["host"]["accuracy"] == 0.5 and sums["donor"]["accuracy"] == 0
    assert [(x["expected"], x["models"][0]["reply"]) for x in samples[:2]] == [("4.0", "It is 4."), ("Blue", "Red")]
    assert calls["host"]["accuracy"] == 0.5 and [x["models"][0]["correct"] for x in samples[-2:]] == [True, False]
    # The donor's template has no tools, which costs it those rows and no others.
    assert (calls["donor"]["rows"], calls["donor"]["left_out"]) == (1, 2) and "accuracy" not in calls["donor"]
    assert "donor could not take 2" in result["verdict"] and "1 of 3" in describe(result)

    for place, role in enumerate(["host", "donor"]):
        model, tokenizer = (x.from_pretrained(root / role) for x in (tf.AutoModelForCausalLM, tf.AutoTokenizer))
        replies, right = ["A. odd", "B. even", "C. no"], []
        for row, sample in zip(CHOICES, samples[2:], strict=False):
            asked = [{"role": "user", "content": "\n".join([row["question"], *replies])}]
            prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True).input_ids
            totals = []
            for tokens in tokenizer(replies).input_ids:
                labels = torch.tensor([[-100] * len(prompt) + tokens])
                totals.append(model(torch.tensor([prompt + tokens]), labels=labels).loss.item() * len(tokens))
            assert sample["models"][place]["answer"] == replies[totals.index(min(totals))]
            right.append(sample["models"][place]["answer"][0] == row["answer"])
        assert choices[role]["accuracy"] == pytest.approx(sum(right) / 12)


def test_a_donor_that_reads_text_answers_in_a_batch_as_it_does_alone(root):
    model = oblivion.OblivionForCausalLM.from_pretrained(root / "fused")
    assert model.config.seams[0].reads_text
    tokenizer = tf.AutoTokenizer.from_pretrained(root / "fused")
    asked = [[{"role": "user", "content": text}] for text in ("the sky", "the even one", "2+2")]
    prompts = [tuple(tokenizer.apply_chat_template(x, add_generation_prompt=True).input_ids) for x in asked]
    decoder = Decoder(model)

    requests = [ReplyRequest(prompt, length) for prompt, length in zip(prompts, (2, 3, 6), strict=True)]
    replies = decoder.replies(requests, lambda request, tokens: len(tokens) == request.max_new_tokens)
    for (prompt, length, _), reply in zip(requests, replies, strict=True):
        want = model.generate(torch.tensor([prompt]), max_new_tokens=length, eos_token_id=None)
        assert reply == want[0, len(prompt) :].tolist()

    choices = [Continuation(x, tuple(tokens)) for x in prompts for tokens in tokenizer(["the", "even so"]).input_ids]
    for (prompt, tokens), result in zip(choices, decoder.likelihoods(choices), strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        want = logits.log_softmax(-1)[range(len(tokens)), tokens].sum().item()
        assert result.log_probability == pytest.approx(want, abs=1e-3)


def test_parents_results_are_kept_until_anything_changes(root, tmp_path, loads):
    for name in ("host", "donor"):
        shutil.copytree(root / name, tmp_path / name)
    first, second = (vote(tmp_path / "host", tmp_path / "donor", tmp_path / name) for name in ("first", "second"))

    def run(fused, rows=SUMS + CHOICES[:2] + TEXTS[:2], **options):
        loads.clear()
        return oblivion.eval(fused, rows, **{"max_new_tokens": 3, **options})["models"][:2], loads

    parents, loaded = run(first)
    assert loaded == ["host", "donor", "first"]
    assert run(second) == (parents, ["second"])
    assert run(second, limit=3)[1] == ["second"]
    for options in ({"max_new_tokens": 4}, {"dtype": "bfloat16"}, {"reuse": False}):
        assert run(second, SUMS, **options)[1] == ["host", "donor", "second"]
    template = tmp_path / "donor" / "chat_template.jinja"
    template.write_text(template.read_text().replace("\n", ": "))
    changed, loaded = run(second)
    assert loaded == ["donor", "second"] and changed[1]["bits_per_byte"] != parents[1]["bits_per_byte"]


def test_the_hosts_row_is_the_original_host_or_says_that_it_is_not(root, tmp_path, capsys):
    shutil.copytree(root / "host", tmp_path / "base")
    fused = vote(tmp_path / "base", root / "donor", tmp_path / "fused")
    alone = oblivion.eval(tmp_path / "base", TEXTS)
    capsys.readouterr()
    assert oblivion.eval(fused, TEXTS)["host_loss"] == pytest.approx(alone["loss"])
    assert "gates closed" not in capsys.readouterr().err  # an unchanged host is not scored twice

    model = oblivion.OblivionForCausalLM.from_pretrained(fused)
    model.host.lm_head.weight.data[100:200] *= 0.5  # as training would change it
    for part in (model, tf.AutoTokenizer.from_pretrained(tmp_path / "base")):
        part.save_pretrained(tmp_path / "tuned")
    result = oblivion.eval(tmp_path / "tuned", TEXTS)
    assert result["models"][0]["bits_per_byte"] == pytest.approx(alone["bits_per_byte"])
    assert abs(result["host_loss"] - alone["loss"]) > 0.01 and "stand_in" not in result["models"][0]

    model.config.host, model.config.fingerprints[""] = "lost", "0"
    model.config.save_pretrained(tmp_path / "tuned")
    lost = oblivion.eval(tmp_path / "tuned", TEXTS)
    assert lost["host_loss"] == pytest.approx(result["host_loss"]) and "with its gates closed" in describe(lost)
    assert lost["models"][0]["parameters"] == result["models"][0]["parameters"]


def test_every_model_is_charged_for_the_same_bytes(root, tmp_path):
    wordy = tiny.TEMPLATE.replace("{{ m.content }}", "{{ m.content }}, and that is all")
    for part in (tiny.stock(tiny.llama(num_hidden_layers=1)), tiny.tokenizer(chat_template=wordy)):
        part.save_pretrained(tmp_path / "wordy")
    rows = [{"messages": chat("hi", {"content": "four"})}]
    alone = oblivion.eval(tmp_path / "wordy", rows)
    donor = oblivion.eval(vote(root / "host", tmp_path / "wordy", tmp_path / "fused"), rows)["models"][1]
    assert donor["bits_per_byte"] == pytest.approx(alone["loss"] * alone["tokens"] / math.log(2) / len("four"))


def test_a_limit_takes_a_sample_that_a_larger_one_holds(root, tmp_path):
    asked = []
    for limit in (3, 6):
        result = oblivion.eval(root / "host", CHOICES, limit=limit, samples=tmp_path / "out.jsonl")
        assert result["documents"] == result["sets"][0]["rows"] == limit and "verdict" not in result
        asked.append({json.loads(x)["question"].split()[0] for x in (tmp_path / "out.jsonl").read_text().splitlines()})
    assert asked[0] < asked[1] and asked[0] != {"0", "1", "2"}


def test_questions_about_pictures(saved, tmp_path):
    Image.new("RGB", (28, 28), "red").save(tmp_path / "red.png")
    data = write(tmp_path / "a.jsonl", [{**row, "image": "red.png"} for row in (SUMS[1], CHOICES[0])])
    oblivion.eval(saved("muse_spark"), data, max_new_tokens=4, samples=tmp_path / "out.jsonl")
    short, choice = (json.loads(line)["models"][0] for line in (tmp_path / "out.jsonl").read_text().splitlines())
    want = oblivion.generate(saved("muse_spark"), "sky", images=[tmp_path / "red.png"], max_new_tokens=4)
    assert short["reply"].strip() == want.strip() and choice["answer"] in ["A. odd", "B. even", "C. no"]


def test_bad_options_cost_nothing(root, tmp_path, loads):
    data = write(tmp_path / "data.jsonl", SUMS)
    for options, message in [
        ({}, "nothing to score"),
        ({"data": data, "samples": data}, "no file of samples"),
        ({"data": data, "limit": 0}, "above 0"),
        ({"data": data, "shots": 2}, "for --tasks"),
        ({"tasks": [data]}, "cannot be loaded"),
    ]:
        with pytest.raises(InputError, match=message):
            oblivion.eval(root / "fused", **options)
    assert not loads and len(data.read_text().splitlines()) == 2


def task(folder, name, rows, metric, **fields):
    files = {"data_files": {"test": str(write(folder / f"{name}.jsonl", rows))}}
    source = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test", "fewshot_split": "test"}
    path = folder / f"{name}.yaml"
    path.write_text(yaml.safe_dump({"task": name, **source, "metric_list": [{"metric": metric}], **fields}))
    return str(path)


@pytest.mark.parametrize("chat_template", [True, False])
def test_tasks_score_as_the_harness_does_by_itself(root, tmp_path, monkeypatch, chat_template):
    from lm_eval import evaluator
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    pick = {"doc_to_text": "question", "doc_to_choice": "choices", "doc_to_target": "{{'ABC'.index(answer)}}"}
    say = {"doc_to_text": "question", "doc_to_target": "answer", "num_fewshot": 0}
    stops = {"until": ["."], "max_gen_toks": 12}
    sums = [{"question": "2+2", "answer": "It is 4"}, {"question": "sky", "answer": "Blue"}]
    read = {"doc_to_text": "", "doc_to_target": "text", "num_fewshot": 0}
    tasks = [
        task(tmp_path, "pick", CHOICES[:5], "acc", output_type="multiple_choice", **pick),
        task(tmp_path, "say", sums, "exact_match", output_type="generate_until", generation_kwargs=stops, **say),
        task(tmp_path, "read", TEXTS[:2], "bits_per_byte", output_type="loglikelihood_rolling", **read),
    ]
    options = {"shots": 1, "chat_template": chat_template, "samples": tmp_path / "out.jsonl"}
    result = oblivion.eval(root / "fused", tasks=",".join(tasks), **options)
    samples = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert "loss" not in result and result["verdict"] in describe(result).replace("\n", " ")

    monkeypatch.setattr(evaluator, "add_env_info", lambda results: None)  # it runs pip
    for place, role in enumerate(["host", "donor"]):
        want = evaluator.simple_evaluate(
            HFLM(str(root / role), device="cpu"),
            tasks=tasks,
            task_manager=TaskManager(include_defaults=False),
            num_fewshot=1,
            apply_chat_template=chat_template,
            bootstrap_iters=0,
        )
        picked, said, text = (by_role(x)[role] for x in result["sets"])
        assert picked["accuracy"] == picked["metrics"]["pick,acc,none"] == want["results"]["pick"]["acc,none"]
        right = [x["filtered_resps"][int(x["target"])][0] for x in want["samples"]["pick"]]
        assert picked["bits_per_byte"] == pytest.approx(-sum(right) / math.log(2) / len("evenoddevenoddeven"), rel=1e-4)
        assert said["accuracy"] == want["results"]["say"]["exact_match,none"]
        assert [x["models"][place]["reply"] for x in samples[5:]] == [x["resps"][0][0] for x in want["samples"]["say"]]
        assert text["bits_per_byte"] == pytest.approx(want["results"]["read"]["bits_per_byte,none"], rel=1e-4)
    assert by_role(result["sets"][1])["host"]["accuracy"] == 0.5 or not chat_template
