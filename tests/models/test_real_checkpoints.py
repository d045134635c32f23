import pytest
import torch
import transformers
from support import EXACT, GPT2, MODES, SMOL, assert_matches

import lamina

pytestmark = pytest.mark.hub
TEXTS = ["The capital of France is", "Hi", "In 1969, after a flight of four days, two astronauts landed on the"]


@pytest.fixture(scope="module", params=[SMOL, GPT2])
def real(request):
    return request.param, transformers.AutoModelForCausalLM.from_pretrained(
        request.param, dtype=torch.float32, attn_implementation="eager"
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("formats", "tolerance"), [(EXACT, 2e-4), ({}, 2e-2)], ids=["float32", "default"])
def test_logits_at_every_step(real, mode, formats, tolerance):
    engine = lamina.load(real[0], mode=mode, **formats)
    assert_matches(engine, real[1], [engine.tokenizer.encode(text) for text in TEXTS], tolerance, max_new_tokens=5)


def test_chat_stream_and_stop():
    engine, messages = lamina.load(SMOL), [{"role": "user", "content": "What is the capital of France?"}]
    done = engine.chat(messages)
    assert "Paris" in done.text
    assert done.finish_reason == "stop"
    assert "".join(engine.stream(messages)) == done.text
