"""The one reader of parts and of tool calls."""

import sys

import pytest
from processes import run

from oblivion import InputError
from oblivion.base_conversation import DATA_PARTS, PROCESSOR_PARTS, REQUEST_PARTS, read_part, read_tool_call


@pytest.mark.parametrize(
    ("part", "in_data", "in_a_processor", "in_a_request"),
    [
        ({"type": "text", "text": "a"}, "a", "a", "a"),
        ({"type": "image"}, None, None, None),
        ({"type": "image", "path": "a"}, "a", "a", None),
        ({"type": "image", "image": "a", "path": "b"}, "b", "a", "a"),
        ({"type": "image", "image": None, "url": "a"}, "a", "a", None),
        ({"type": "video_url", "video_url": "a"}, "a", "a", "a"),
        ({"type": "audio", "bytes": b"a"}, None, b"a", None),
        ({"type": "audio", "base64": "a"}, None, None, "a"),
    ],
)
def test_each_caller_finds_media_under_its_own_keys(part, in_data, in_a_processor, in_a_request):
    read = [read_part(part, part_format) for part_format in (DATA_PARTS, PROCESSOR_PARTS, REQUEST_PARTS)]
    kind = part["type"].removesuffix("_url")
    assert read == [(kind, in_data), (kind, in_a_processor), (kind, in_a_request)]


@pytest.mark.parametrize("part", ["a", {}, {"type": ["text"]}, {"type": "input_audio", "input_audio": "a"}])
def test_a_part_of_an_unknown_type_is_refused(part):
    with pytest.raises(InputError, match="needs the type text, image, video or audio"):
        read_part(part, DATA_PARTS)


def test_a_calls_arguments_become_an_object_and_the_given_call_is_unchanged():
    given = {"id": "1", "function": {"name": "f", "arguments": '{"a": 1}'}}
    want = {"id": "1", "function": {"name": "f", "arguments": {"a": 1}}}
    assert read_tool_call(given) == read_tool_call(want) == want
    assert given["function"]["arguments"] == '{"a": 1}'


def test_it_needs_no_library_for_tensors_or_media(tmp_path):
    script = "import sys, oblivion.base_conversation; print({'torch', 'PIL', 'av'} & set(sys.modules))"
    assert run(sys.executable, "-c", script, cwd=tmp_path).strip() == "set()"
