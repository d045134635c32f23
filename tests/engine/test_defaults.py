"""A checkpoint's generation settings, and padded prompts, as transformers' `generate` takes them."""

import json
import shutil

import pytest
import torch
import transformers
from families import edit_config
from support import EXACT, random_prompts

import lamina

[PROMPT] = random_prompts(5)
MANY = list(range(3, 200))


@pytest.fixture
def folder(llama, tmp_path):
    return shutil.copytree(llama.folder, tmp_path / "model")


def write_settings(folder, **settings):
    (folder / "generation_config.json").write_text(json.dumps(settings))


def check_as_transformers(folder, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = model.generate(torch.tensor([PROMPT]), **options)[0, len(PROMPT) :].tolist()
    assert lamina.load(folder, **EXACT).generate([PROMPT], **options)[0].token_ids == expected
    return expected


@pytest.mark.parametrize(
    "settings",
    [
        {"suppress_tokens": MANY},
        {"begin_suppress_tokens": MANY},
        {"top_k": -1, "temperature": 0, "do_sample": False},
        {"no_repeat_ngram_size": 1, "num_beams": 2},
        {"eos_token_id": MANY, "min_new_tokens": 4},
    ],
    ids=",".join,
)
@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_a_checkpoints_settings_hold(folder, file, settings):
    if file == "config.json":
        (folder / "generation_config.json").unlink()
        edit_config(folder, **settings)
    else:
        write_settings(folder, **settings)
    check_as_transformers(folder, max_new_tokens=20)


def test_a_checkpoints_max_length_counts_the_prompt(folder):
    write_settings(folder, max_length=12)
    assert len(check_as_transformers(folder)) == 7
    assert len(check_as_transformers(folder, max_new_tokens=9)) == 9


@pytest.mark.parametrize(
    ("name", "value"), [("suppress_tokens", MANY), ("eos_token_id", MANY), ("repetition_penalty", 0.2)]
)
def test_none_turns_a_checkpoints_setting_off(folder, name, value):
    write_settings(folder, **{name: value})
    turned_off = check_as_transformers(folder, max_new_tokens=20, **{name: None})
    assert turned_off != check_as_transformers(folder, max_new_tokens=20)


@pytest.mark.parametrize("has_mask", [False, True])
def test_padding_is_not_attended_to(folder, has_mask):
    write_settings(folder, pad_token_id=0, eos_token_id=2)
    ids = torch.tensor([[0, 0, 0, 5, 6], [7, 8, 9, 10, 11]])
    options = {"max_new_tokens": 6} | ({"attention_mask": ids > 5} if has_mask else {})
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(ids, **options)[:, 5:].tolist()
    assert [done.token_ids for done in lamina.load(folder, **EXACT).generate(ids, **options)] == expected


def test_a_pad_token_is_used_or_said_to_have_no_effect(llama):
    engine = lamina.load(llama.folder)
    [padded] = engine.generate(torch.tensor([[0, 0, 5]]), pad_token_id=torch.tensor(0), max_new_tokens=1)
    [listed] = engine.generate([[0, 0, 5]], pad_token_id=0, max_new_tokens=1)
    assert (padded.prompt_tokens, list(padded.inactive)) == (1, [])
    assert (listed.prompt_tokens, list(listed.inactive)) == (3, ["pad_token_id"])


def test_a_checkpoints_max_length_is_cut_to_what_fits(folder, monkeypatch):
    write_settings(folder, max_length=10**9, eos_token_id=MANY)
    monkeypatch.setattr("lamina.utils.host.free_memory", lambda: 10**8)
    assert lamina.load(folder).generate([PROMPT])[0].finish_reason == "stop"


def test_a_tokenizers_output_is_a_batch_of_prompts(llama):
    engine = lamina.load(llama.folder, **EXACT)
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama.folder, pad_token="<end>")
    texts = ["a", "longer"]
    assert engine.generate(tokenizer(texts, padding=True), max_new_tokens=4) == engine.generate(texts, max_new_tokens=4)
