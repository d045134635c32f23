"""A vocabulary as GGUF stores it, against the tokenizer that it came from."""

import itertools
import json
from pydoc_data.topics import topics
from types import SimpleNamespace

import pytest
import transformers
from gguf import TokenType
from hypothesis import given
from hypothesis import strategies as st
from support import GPT2, SMOL
from tokenizers import Tokenizer, models, normalizers, trainers

from lamina.checkpoint.bpe import SPLITTINGS
from lamina.checkpoint.gguf.tokenizer import end_token_ids, read_tokenizer

PROSE = topics["formatstrings"]
TEXTS = [PROSE, "  I'VE   12345 año 東京🦙\r\n\n\tx ", "<|im_start|>user\nHi<|im_end|>\n<|endoftext|>", ""]


def model_with(template=None, **keys):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return SimpleNamespace(name="model.gguf", metadata=metadata | {"tokenizer.chat_template": template})


def byte_level_keys(tokenizer):
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    special = tokenizer.get_added_vocab()
    return {
        "model": "gpt2",
        "tokens": tokens,
        "token_type": [TokenType.CONTROL if token in special else TokenType.NORMAL for token in tokens],
        "merges": [" ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]],
        "eos_token_id": tokenizer.eos_token_id,
    }


@pytest.mark.hub
@pytest.mark.parametrize(("name", "pre"), [(SMOL, "smollm"), (GPT2, "gpt-2")])
def test_real_vocabularies(name, pre):
    original = transformers.PreTrainedTokenizerFast.from_pretrained(name, eos_token="<|endoftext|>")
    model = model_with(original.chat_template, pre=pre, **byte_level_keys(original))
    tokenizer = read_tokenizer(model)
    for text in TEXTS:
        assert tokenizer(text).input_ids == original(text).input_ids
        assert tokenizer.decode(tokenizer(text).input_ids) == text
    if original.chat_template:
        chat = [{"role": "user", "content": "Hi"}]
        assert tokenizer.apply_chat_template(chat) == original.apply_chat_template(chat)
        assert set(end_token_ids(model, tokenizer)) == {0, 2}


@pytest.mark.parametrize(
    ("added", "ends"),
    [(["<|end|>"], [257]), (["<|end|>", "<|return|>"], [258]), (["<turn|>", "<|tool_response>"], [257, 258])],
    ids=["Phi-3", "gpt-oss", "Gemma 4"],
)
def test_the_tokens_that_end_a_turn(llama, added, ends):
    original = transformers.AutoTokenizer.from_pretrained(llama.folder)
    original.add_tokens(added, special_tokens=True)
    model = model_with(pre="gpt-2", **byte_level_keys(original))
    assert sorted(end_token_ids(model, read_tokenizer(model))) == [256, *ends]


@pytest.mark.parametrize("pre", SPLITTINGS)
def test_every_way_of_splitting_keeps_the_text(llama, pre):
    keys = byte_level_keys(transformers.AutoTokenizer.from_pretrained(llama.folder))
    tokenizer = read_tokenizer(model_with(pre=pre, bos_token_id=256, add_bos_token=True, **keys))
    for text in TEXTS:
        assert tokenizer.decode(tokenizer(text).input_ids) == f"<end>{text}"


@pytest.fixture(scope="module")
def sentencepiece():
    trained = Tokenizer(models.BPE())
    trained.normalizer = normalizers.Replace(" ", "▁")
    trained.train_from_iterator(
        [f" {word}" for word in PROSE.split()], trainers.BpeTrainer(vocab_size=400, show_progress=False)
    )
    pieces = sorted(trained.get_vocab(), key=trained.token_to_id)
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    kinds = [TokenType.UNKNOWN, *[TokenType.CONTROL] * 2, *[TokenType.BYTE] * 256, *[TokenType.NORMAL] * len(pieces)]
    scores = [-float(index) for index in range(len(tokens))]
    return tokens, read_tokenizer(
        model_with(model="llama", tokens=tokens, token_type=kinds, scores=scores, bos_token_id=1)
    )


@given(start=st.integers(0, 5000), extra=st.text("aé🦙 \n", max_size=4))
def test_sentencepiece_joins_the_pair_with_the_highest_score(sentencepiece, start, extra):
    tokens, tokenizer = sentencepiece
    text = PROSE[start : start + 60] + extra
    pieces = list(f" {text}".replace(" ", "▁"))
    while joins := [(tokens.index(a + b), i) for i, (a, b) in enumerate(itertools.pairwise(pieces)) if a + b in tokens]:
        place = min(joins)[1]
        pieces[place : place + 2] = ["".join(pieces[place : place + 2])]
    ids = [[tokens.index(piece)] if piece in tokens else [3 + byte for byte in piece.encode()] for piece in pieces]
    assert tokenizer(text).input_ids == [1, *itertools.chain(*ids)]
    assert tokenizer.decode(tokenizer(text).input_ids[1:]) == text


def test_an_unknown_tokenizer_leaves_token_ids(caplog):
    assert read_tokenizer(model_with(model="gpt2", pre="new")) is None
    assert "does not know (gpt2, new); give it token ids" in caplog.text
