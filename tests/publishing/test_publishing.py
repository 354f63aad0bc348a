"""The card, the endpoint handler, and uploading."""

import base64
import json
import re
import shutil
import sys
import xml.etree.ElementTree as ElementTree
import zipfile

import hub
import omni
import pytest
import tiny
import torch
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from processes import ROOT, handler_in, run
from safetensors.torch import load_file, save_file

import oblivion
from oblivion import InputError
from oblivion.evaluating.results import set_table
from oblivion.serving.requests import Responder


def greedy(model, ids, new, **options):
    output = model.generate(torch.tensor([ids]), max_new_tokens=new, **options)
    return tiny.tokenizer().decode(output[0, len(ids) :], skip_special_tokens=True)


def asking(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}]


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved("attention_only"), tmp_path / "my-model")


def test_a_card_holds_the_models_own_outputs_and_results_and_its_snippet_runs(folder, corpus, monkeypatch, capsys):
    card = ModelCard.load(oblivion.card(folder, data=corpus, max_new_tokens=6))
    model = tiny.readable(tiny.attention_only())
    assert (card.data.library_name, card.data.pipeline_tag) == ("transformers", "text-generation")
    assert "custom_code" in card.data.tags
    for example in card.data.widget:
        ids = tiny.tokenizer().apply_chat_template(example["messages"], add_generation_prompt=True).input_ids
        assert example["output"]["text"] == greedy(model, ids, 6)
    assert card.data.eval_results[0].metric_value == pytest.approx(oblivion.eval(folder, corpus)["loss"])
    assert "seam gemma" in "".join(ElementTree.parse(folder / "stack.svg").getroot().itertext())
    assert str(folder.parent) not in card.content
    monkeypatch.chdir(folder.parent)
    exec(re.search(r"```python\n(.*?)```", card.text, re.S)[1], {})
    assert "What is a prime number?" in capsys.readouterr().out


def test_a_card_has_evals_verdict_and_table_with_the_original_hosts_score(fused, parents, corpus, tmp_path):
    folder = shutil.copytree(fused, tmp_path / "trained")
    weights = load_file(folder / "model.safetensors")
    trained = {name: tensor * (3 if ".ln_f." in name else 1) for name, tensor in weights.items()}  # as --full would
    save_file(trained, folder / "model.safetensors")
    data = [corpus, tmp_path / "<b>|[a](b).txt"]
    data[1].write_text("a quite different text\n" * 3)

    text = ModelCard.load(oblivion.card(folder, data=data, max_new_tokens=1)).text
    page = MarkdownIt().enable("table").render(text)
    first_table = ElementTree.fromstring(re.search("<table>.*?</table>", page, re.S)[0])
    rows = [tuple("".join(cell.itertext()) for cell in row) for row in first_table.iter("tr")]
    result = oblivion.eval(folder, data)
    assert rows == set_table(result["sets"])
    assert result["verdict"].split(":")[0] in " ".join(text.split())
    assert not re.search("<b>|<a ", page) and str(tmp_path) not in text

    stated = re.search(r"\| host \| `gpt2` \| ([\d.]+)", text)[1]
    assert float(stated) == pytest.approx(oblivion.eval(parents / "gpt2", data)["bits_per_byte"], abs=1e-4)
    assert abs(float(stated) - oblivion.eval(folder, data, gates=0.0)["bits_per_byte"]) > 0.1


def test_what_a_user_typed_stays_text_in_a_card(folder):
    typed = '<script>x</script>\n---\n```\n# {{ 7 * 7 }} "[a](b)'
    card = ModelCard.load(oblivion.card(folder, prompts=[typed], repo_id="<b>|`x", max_new_tokens=2))
    page = MarkdownIt().render(card.text)
    assert card.data.widget[0]["messages"][0]["content"] == typed
    assert not re.search("<script|<b>|<a |<h1>.*7", page)
    assert "{{ 7 * 7 }}" in page


def test_a_card_replaces_its_own_earlier_self_and_keeps_an_edited_one(folder):
    for _ in range(2):
        readme = oblivion.card(folder, max_new_tokens=2)
    assert not list(folder.glob("*.previous*"))
    readme.write_text(edited := readme.read_text().replace("## Use", "My notes.\n\n## Use"))
    oblivion.card(folder, max_new_tokens=2)
    assert (folder / "README.md.previous").read_text() == edited


def test_the_repositorys_own_readme_is_a_card():
    data = ModelCard.load(ROOT / "README.md").data
    assert (data.library_name, data.pipeline_tag, data.license) == ("transformers", "text-generation", "apache-2.0")


@pytest.mark.parametrize("name", ["flagship", "qwen3_omni"])
def test_the_handler_takes_media_as_data_and_in_no_other_way(name, saved, tmp_path, monkeypatch):
    folder, picture = shutil.copytree(saved(name), tmp_path / name), omni.picture_file(omni.pixels(56, 84))
    oblivion.card(folder, max_new_tokens=1)
    (tmp_path / "picture.png").write_bytes(picture)
    want = oblivion.generate(folder, "What?", images=[picture], max_new_tokens=5)
    encoded = base64.b64encode(picture).decode()
    monkeypatch.setitem(sys.modules, "oblivion", None)
    handler = handler_in(folder)
    for part in (
        {"type": "image", "image": encoded},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}},
    ):
        assert handler({"inputs": asking(part), "parameters": {"max_new_tokens": 5}}) == [{"generated_text": want}]
    for key in ("image", "url", "path"):
        for place in (str(tmp_path / "picture.png"), (tmp_path / "picture.png").as_uri()):
            with pytest.raises(ValueError, match="never opened"):
                handler({"inputs": asking({"type": "image", key: place})})


def test_a_request_sets_gates_stops_and_seeds():
    respond = Responder(model := tiny.readable(tiny.attention_only()), tiny.tokenizer(), None)
    ids = tiny.tokenizer()("Hello").input_ids

    def answer(**parameters):
        return respond({"inputs": "Hello", "parameters": {"max_new_tokens": 12} | parameters})[0]["generated_text"]

    assert answer() == greedy(model, ids, 12) != answer(gates=0) == greedy(model, ids, 12, gates=0.0)
    assert answer(return_full_text=True) == "Hello" + answer()
    sampled = answer(temperature=1, seed=3)
    assert sampled == answer(do_sample=True, seed=3) != answer(temperature=1, seed=4)
    stop = next(letter for letter in sampled[1:] if letter.isalnum())
    assert answer(temperature=1, seed=3, stop=stop) == sampled.partition(stop)[0]


@pytest.mark.parametrize(
    ("inputs", "parameters", "message"),
    [
        (7, {}, "text, or a list"),
        ("", {}, "empty"),
        ("x" * 96, {}, "at most 96"),
        ("x" * 400_001, {}, "400,000 characters"),
        ("\ud800", {}, "surrogate"),
        (["Hi"], {}, "should be an object"),
        (asking() * 257, {}, "256 messages"),
        (asking(*[{"type": "image", "image": "AAAA"}] * 17), {}, "16 items"),
        (asking({"type": "image", "image": "AAAA"}), {}, "takes no image"),
        ("x", {"max_new_tokens": 4097}, "from 1 to 4096"),
        ("x", {"temperature": float("nan")}, "temperature must"),
        ("x", {"gates": {"other": 1}}, "gates should"),
        ("x", {"custom_generate": "x"}, "is unknown"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_request_is_refused_by_name(inputs, parameters, message):
    with pytest.raises(InputError, match=message):
        Responder(tiny.attention_only(), tiny.tokenizer(), None)({"inputs": inputs, "parameters": parameters})


def test_a_published_fusion_names_its_parents_and_loads_back_from_the_hub(parents, tmp_path):
    for name, license in (("gpt2", "mit"), ("llama", "other\nlicense_name: ours\nlicense_link: TERMS")):
        (shutil.copytree(parents / name, tmp_path / "hub" / name) / "README.md").write_text(
            f"---\nlicense: {license}\n---\n"
        )
    (tmp_path / "hub" / "open").mkdir()
    (tmp_path / "hub" / "open" / "model-00001-of-00002.safetensors").touch()
    (tmp_path / "hub" / ".flaky").touch()
    script = f"""
import oblivion, torch, transformers
def attempt(*args, **options):
    try: oblivion.publish("fused", *args, **options)
    except oblivion.InputError as error: print(error)
oblivion.fuse({{"host": "org/gpt2", "seams": [{tiny.seam("llama", "org/llama", 1, 2, 1)}]}}, "fused")
open("fused/training_args.bin", "w").close()
attempt("org/new"), attempt("org/open"), attempt("org/open", public=True)
oblivion.publish(oblivion.extract("fused", "small"), "org/small")
exec(open("small/README.md").read().split("```")[1].removeprefix("python").replace("print", ""))
oblivion.card("fused", license="made-up", max_new_tokens=1), attempt("org/new")
oblivion.fuse({{"host": "org/llama", "seams": [{{"name": "v", "donor": "org/llama"}}]}}, "one")
oblivion.card("one", max_new_tokens=1)
names = "fused", "org/new"
models = [transformers.AutoModelForCausalLM.from_pretrained(name, trust_remote_code=True) for name in names]
assert torch.equal(*(model(torch.arange(9)[None]).logits for model in models))
"""
    with hub.serving(tmp_path / "hub") as (endpoint, _):
        settings = {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "home"), "HF_TOKEN": hub.TOKEN}
        said = run(sys.executable, "-c", script, cwd=tmp_path, **settings)
    public, unknown = said.splitlines()
    assert public == "org/open is public. Pass --public to upload to it." and "license is unknown" in unknown
    assert {x.name for x in (tmp_path / "hub" / "small").glob("[!.]*")} == {
        "README.md",
        "recipe.yaml",
        "llama.safetensors",
        "stack.svg",
    }
    terms = ModelCard.load(tmp_path / "one" / "README.md").data
    assert terms.license_name == "ours" and terms.license_link.endswith(f"/org/llama/resolve/{hub.COMMIT}/TERMS")
    new, opened = ({path.name for path in (tmp_path / "hub" / name).iterdir()} for name in ("new", "open"))
    assert new - opened == {".private"} and not opened - new
    assert {"handler.py", "model_requirements.txt", "stack.svg"} <= new
    assert not {"training_args.bin", "requirements.txt"} & new
    card = ModelCard.load(tmp_path / "hub" / "open" / "README.md")
    assert card.data.base_model == ["org/gpt2", "org/llama"]
    assert f"`org/gpt2` | `{hub.COMMIT}` | `mit`" in card.text and "name = 'org/open'" in card.text
    assert re.search(r"\| donor \| `org/llama` \| not measured \| [\d,]+ \| [\d.]+ \|", card.text)


def test_a_hub_that_fails_is_not_said_to_lack_a_file(parents, tmp_path):
    (shutil.copytree(parents / "llama", tmp_path / "hub" / "llama") / ".503-model.safetensors.index.json").touch()
    script = """
import time, oblivion
time.sleep = lambda seconds: None
try: oblivion.generate("org/llama", "Hi")
except oblivion.InputError as error: print(error)
"""
    with hub.serving(tmp_path / "hub") as (endpoint, _):
        said = run(sys.executable, "-c", script, cwd=tmp_path, HF_ENDPOINT=endpoint, HF_HOME=str(tmp_path / "home"))
    assert "Try again" in said and "503" in said


def test_beside_an_old_transformers_the_handler_runs_the_model_in_an_environment_of_its_own(folder, monkeypatch):
    oblivion.card(folder, max_new_tokens=1)
    # The one requirement is a wheel that brings in this environment's packages. Without it the child has no PyTorch.
    wheel = folder.parent / "packages-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("packages.pth", "\n".join(sys.path))
        archive.writestr("packages-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: packages\nVersion: 1\n")
        archive.writestr("packages-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("packages-1.dist-info/RECORD", "")
    (folder / "model_requirements.txt").write_text(f"--no-index\n{wheel}\n")
    monkeypatch.setenv("PIP_DISABLE_PIP_VERSION_CHECK", "1")
    monkeypatch.setattr("tempfile.tempdir", str(folder.parent))
    monkeypatch.setattr("venv.EnvBuilder._setup_pip", lambda *args: pytest.fail("the image has no ensurepip"))
    handler = handler_in(folder, __version__="4.51.3")
    assert handler.respond.process.args[0].startswith(str(folder.parent))
    with handler.respond.process:
        with pytest.raises(ValueError, match="is empty"):
            handler({"inputs": ""})
        answer = handler({"inputs": "Hi", "parameters": {"max_new_tokens": 5}})
    assert answer == [{"generated_text": oblivion.generate(folder, "Hi", max_new_tokens=5, raw=True)}]


def test_a_space_gets_weights_only_when_asked(folder, tmp_path):
    with pytest.raises(InputError, match=r"Hub id, or pass --with-weights"):
        oblivion.app(folder, space=tmp_path / "space")
    with pytest.raises(InputError, match="is for --space"):
        oblivion.app(folder, with_weights=True)
    assert list(tmp_path.iterdir()) == [folder]
    space = oblivion.app(folder, space=tmp_path / "space", with_weights=True)
    assert (space / "model" / "model.safetensors").read_bytes() == (folder / "model.safetensors").read_bytes()


def test_a_space_refuses_weights_that_it_cannot_hold(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("oblivion.publishing.app.MAX_SPACE_WEIGHT_BYTES", 1000)
    with pytest.raises(InputError, match=r"holds 1 GB.*by its Hub id"):
        oblivion.app(folder, space=tmp_path / "space", with_weights=True)


@pytest.mark.parametrize("broken", ["oblivion_seam.py", "model.safetensors", "config.json"])
def test_a_folder_that_does_not_load_is_not_published(folder, broken, monkeypatch):
    monkeypatch.setattr("huggingface_hub.HfApi.create_repo", lambda *args, **options: pytest.fail("it went on"))
    fields = json.loads((folder / "config.json").read_text())
    (folder / broken).write_text(
        json.dumps(fields | {"seams": [fields["seams"][0] | {"last_layer": 3}]}) if "json" in broken else "oops"
    )
    with pytest.raises(InputError, match=r"does not load|cut off"):
        oblivion.publish(folder, "org/new")
