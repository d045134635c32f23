"""From tokens to text, with byte-level tokenizers and with those of Llama 2's kind."""

import random

import pytest
import transformers
from support import ODD_SIZES, byte_tokenizer, forcing, write_checkpoint
from tokenizers import Tokenizer, decoders, models, normalizers, processors

import lamina

WORDS = ["▁", "▁Once", "▁upon", "▁a", "▁time", "▁there", "▁was", ","]


def sentencepiece_tokenizer():
    """A word's token has its leading space, which decoding drops from the first. Other text falls back on bytes."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *WORDS]
    tokenizer = Tokenizer(models.Unigram([(token, -1.0) for token in tokens], unk_id=0, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    template = "{{ bos_token }}{% for message in messages %}{{ message.content }}{% endfor %}"
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, **special)


def engine_with(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    write_checkpoint(folder, **ODD_SIZES | {"vocab_size": len(tokenizer) + 3})
    tokenizer.save_pretrained(folder)
    return lamina.load(folder)


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    return engine_with(byte_tokenizer(), tmp_path_factory)


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    return engine_with(sentencepiece_tokenizer(), tmp_path_factory)


@pytest.fixture(params=["byte_level", "sentencepiece"])
def engine(request):
    return request.getfixturevalue(request.param)


def writing(engine, text):
    return forcing(engine.tokenizer.encode(text, add_special_tokens=False))


def test_streaming_never_splits_a_character(byte_level):
    text = "a 你好, 👩‍🚀 é!"
    assert list(byte_level.stream("x", **writing(byte_level, text))) == list(text)


def test_prompt_and_text_read_as_the_model_wrote_them(sentencepiece):
    def answer():
        return writing(sentencepiece, "time there was")

    assert sentencepiece.generate("Once upon a", **answer())[0].text == " time there was"
    assert list(sentencepiece.stream("Once upon a", **answer())) == [" time", " there", " was"]
    question = {"role": "user", "content": "Once"}
    assert sentencepiece.chat([question], **answer()).text == "time there was"
    assert (
        sentencepiece.chat([question, {"role": "assistant", "content": " upon a"}], **answer()).text
        == " time there was"
    )


def test_pieces_join_to_the_whole_text_for_any_tokens(engine):
    choices = random.Random(0)
    vocab = len(engine.tokenizer) + 3
    parts = [engine.tokenizer.encode(text, add_special_tokens=False) for text in ("你好", "é", "upon a", " ")]
    parts += [engine.tokenizer.all_special_ids, [vocab - 1]]
    for _ in range(150):
        tokens = []
        while len(tokens) < 12:
            part = choices.choice([*parts, [choices.randrange(vocab)]])
            tokens += part[: choices.choice([None, None, choices.randint(1, 4)])]
        prompt = choices.choice(["Once upon a", "Once 你"])
        options = forcing(tokens) | {"stop": choices.choice([[], ["好", "on a"]])}
        [done] = engine.generate(prompt, **options)
        assert "".join(engine.stream(prompt, **options)) == done.text
        if prompt.isascii() and done.finish_reason == "length":
            whole = engine.tokenizer.encode(prompt) + tokens
            assert prompt + done.text == engine.tokenizer.decode(whole, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("stop", "expected"),
    [("你", "a time, "), (["was", "me, "], "a ti"), ("time, 好", None), ("was!", None), ("a t", ""), ("Once", None)],
)
def test_stop_is_left_out_of_the_text(engine, stop, expected):
    text = "a time, 你好 there was"
    messages = [{"role": "user", "content": "Once"}]
    done = engine.chat(messages, stop=stop, **writing(engine, text))
    assert (done.text, done.finish_reason) == ((text, "length") if expected is None else (expected, "stop"))
    assert "".join(engine.stream(messages, stop=stop, **writing(engine, text))) == done.text


@pytest.mark.parametrize(("context", "continuation"), [("Once up", "on"), ("Once ", "upon"), ([1], " time")])
def test_a_continuation_gains_no_space(sentencepiece, context, continuation):
    tokenizer = sentencepiece.tokenizer
    tokens = ["▁time"] if continuation == " time" else [f"<0x{byte:02X}>" for byte in continuation.encode()]
    expected = sentencepiece.score([context], [tokenizer.convert_tokens_to_ids(tokens)], batch_invariant=True)
    assert sentencepiece.score([context], [continuation], batch_invariant=True) == expected


def test_a_continuation_is_scored_as_it_is_tokenized_after_its_context(sentencepiece):
    ids = sentencepiece.tokenizer.encode("Once upon a time there")
    assert sentencepiece.score(["Once upon a"], [" time there"], batch_invariant=True) == sentencepiece.score(
        [ids[:-2]], [ids[-2:]], batch_invariant=True
    )
