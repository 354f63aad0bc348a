import pytest

import oblivion
from oblivion import InputError
from oblivion.fusing.recipe import read_recipe

CLEAN = """host: gpt2
seams:
  - name: no
    donor: llama
    first_layer: 1
    last_layer: 2
    after_layer: 0
    gate: 5e-1
"""


@pytest.fixture
def write(parents, tmp_path):
    for name in ("gpt2", "llama"):
        (tmp_path / name).symlink_to(parents / name)

    def write(text, encoding="utf-8"):
        (tmp_path / "recipe.yaml").write_bytes(text.encode(encoding))
        return tmp_path / "recipe.yaml"

    return write


def test_a_recipe_reads_the_same_however_it_was_saved(write, tmp_path):
    clean = read_recipe(write(CLEAN))
    assert (clean.host, clean.seams[0].name, clean.seams[0].gate) == (str(tmp_path / "gpt2"), "no", 0.5)
    assert read_recipe(write("\ufeff\r\n" + CLEAN.replace("\n", "  \r\n\r\n"))) == clean
    with pytest.raises(InputError, match="Save it as UTF-8"):
        read_recipe(write(CLEAN, "utf-16"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("first_layer", "frist_layer", "unknown key 'frist_layer'. Did you mean 'first_layer'"),
        ("host: gpt2", "", "lacks host"),
        ("first_layer: 1", "first_layer: 3", "first_layer 3 comes after last_layer 2"),
        ("first_layer: 1", "first_layer: -1", "the donor has 0-3"),
        ("first_layer: 1", "first_layer: 1.5", "whole number, not '1.5'"),
        ("last_layer: 2", "last_layer: 4", "the donor has 0-3"),
        ("after_layer: 0", "after_layer: 3", "the host has 0-2"),
        ("gate: 5e-1", "gate: nan", "finite"),
        ("gate: 5e-1", "max_relative_rms: 0", "above 0"),
        ("gate: 5e-1", "bypass: maybe", "true or false"),
        ("gate: 5e-1", "last_layer: 3", "line 8 gives 'last_layer' a second time"),
        ("name: no", "name: a.b", "only letters"),
        ("name: no", "name: keys", "choose another"),
        ("seams:\n", "seams:\n" + CLEAN.partition("seams:\n")[2], "two seams are named 'no'"),
        ("seams:", "dtype: int8\nseams:", "dtype should be one of"),
        ("seams:", "format_version: 2\nseams:", "format_version 2"),
        ("donor: llama", "donor: ./no/such/folder", "neither a folder"),
        ("    donor", "\tdonor", "not a valid recipe"),
        ("gpt2", "[" * 5000, "nested more than"),
        ("gpt2", "x" * 200_000, "the limit is 100.0 kB"),
        (CLEAN, "", "`key: value` lines"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_recipe_is_refused_by_its_cause(write, tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        oblivion.fuse(write(CLEAN.replace(old, new)), tmp_path / "out")
    assert not list(tmp_path.glob("*out*"))
