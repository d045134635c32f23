"""Whatever is saved comes back, and whatever else is refused with a message."""

import csv
import io
import json

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from lamina import LaminaError
from lamina.bench.results import Results
from lamina.cli.layers import _from_file
from lamina.loader.calibration.quant_config import QuantConfig
from lamina.utils.files.prompts import read_prompts
from lamina.utils.files.settings import read_json_settings, read_yaml_settings
from lamina.utils.files.text import read_passage

LETTERS = st.characters(exclude_categories=["Cs", "Cc"], exclude_characters="\ufeff") | st.sampled_from(',;|"\t a')
LINES = st.text(LETTERS, min_size=1, max_size=20).filter(str.strip)
PARAGRAPHS = st.lists(LINES, min_size=1, max_size=3).map("\n".join)
WAYS = st.tuples(
    st.sampled_from(["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"]), st.sampled_from(["\n", "\r\n", "\r"])
)
CASES = st.sampled_from([str.lower, str.upper, str.title])
KEYS = st.text("abc_", max_size=6).map("k{}".format)
FRAGMENTS = [*'{}[]:,;"\n\t -#&*?|\\\0\xa0', "prompt", "mode", "batch_size", "1", "1e999", "null", "<<", '"mode":']
FRAGMENTS += ["!!bool ", "!!timestamp ", "!!int ", "!!set ", "2024-13-01", '"allowlist":', '"format":1', "\\ud800"]


@pytest.fixture(scope="module")
def save(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my files")

    def write(name, text, way):
        (folder / name).write_bytes(("\ufeff" + text.replace("\n", way[1])).encode(way[0]))
        return folder / name

    return write


@given(st.lists(LINES, min_size=1, max_size=5), st.sampled_from(["\n", "\n\n", "\n \n"]), WAYS)
def test_lines_come_back(save, prompts, gap, way):
    assert read_prompts(save("p.txt", gap + gap.join(prompts), way)) == prompts


@given(PARAGRAPHS, st.sampled_from(["", "\n", " \n\n"]), WAYS)
def test_a_passage_comes_back_without_the_blank_lines_around_it(save, text, blank, way):
    assert read_passage(save("t.txt", f"{blank}{text}\n{blank}", way)) == text + "\n"


@given(
    st.lists(PARAGRAPHS | st.lists(st.integers(0, 10**6), min_size=1, max_size=4), min_size=1, max_size=5),
    CASES,
    st.sampled_from([None, 2]),
    st.booleans(),
    st.sampled_from(["p.json", "p.jsonl"]),
    WAYS,
)
def test_json_comes_back(save, prompts, case, indent, one_array, name, way):
    records = [{"id": index, case("prompt"): prompt} for index, prompt in enumerate(prompts)]
    values = [json.dumps(value, indent=indent, ensure_ascii=False) for value in ([records] if one_array else records)]
    assert read_prompts(save(name, "\n\n".join(values), way)) == prompts


@settings(max_examples=80)
@given(
    st.lists(PARAGRAPHS.map(str.strip), min_size=1, max_size=5),
    st.permutations(["id", "prompt", "note"]),
    st.sampled_from(",;\t|"),
    st.sampled_from([[], [["Prompts"]], [["Prompts", "", ""], []], [["Text"], ["Exported, by me"]], [["sep=;"]]]),
    CASES,
    WAYS,
)
def test_tables_come_back(save, prompts, names, separator, title, case, way):
    rows = [[{"id": 7, "prompt": prompt, "note": ""}[name] for name in names] for prompt in prompts]
    csv.writer(out := io.StringIO(), delimiter=separator, lineterminator="\n").writerows(
        [*title, map(case, names), *rows, ["", "", ""]]
    )
    assert read_prompts(save("p.csv", out.getvalue(), way)) == prompts


@given(st.dictionaries(KEYS, st.integers() | LINES | st.lists(st.booleans(), max_size=2), min_size=1), CASES, WAYS)
def test_settings_come_back_in_lower_case(save, fields, case, way):
    typed = {case(key): value for key, value in fields.items()}
    for file in (
        read_yaml_settings(save("s.yaml", yaml.safe_dump(typed, sort_keys=False), way)),
        read_json_settings(save("s.json", json.dumps(typed, indent=1), way), ()),
    ):
        assert file.fields == fields
        for key in fields:
            assert case(key) in file.text.split("\n")[int(file.place(key).rpartition(" ")[2]) - 1]


@pytest.mark.parametrize(
    ("name", "read"),
    [
        *((f"p.{suffix}", read_prompts) for suffix in ("txt", "csv", "jsonl")),
        ("l.yaml", _from_file),
        ("q.json", QuantConfig.read),
        ("r.json", Results.read),
    ],
)
@settings(max_examples=150)
@given(data=st.binary(max_size=30) | st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join).map(str.encode))
@example(data=b"a: !!bool b")
@example(data=b"a: !!timestamp b")
@example(data=b"!!set {a}")
@example(data=b'against: "\\0"')
@example(data=b'{"mode": "measure", "self": 1, "allowlist": {"names": ["("]}}')
def test_anything_is_read_or_refused_by_name(tmp_path_factory, name, read, data):
    (path := tmp_path_factory.getbasetemp() / name).write_bytes(data)
    refusal = None
    try:
        read(path)
    except LaminaError as error:  # Any other exception fails the test.
        refusal = str(error)
    assert refusal is None or str(path) in refusal
