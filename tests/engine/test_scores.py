"""`score` and `logprobs` against transformers' logits, and OpenAI's biases and penalties against their formulas."""

import pytest
import torch
from support import EXACT, MODES, oracle_logits, random_prompts

import lamina


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_score(request, family, mode):
    tiny = request.getfixturevalue(family)
    engine = lamina.load(tiny.folder, mode=mode, **EXACT)
    short, long = random_prompts(1, 200)
    contexts = [short, long, long, long, short]
    continuations = [*random_prompts(600, 1, 9, 9, seed=1), []]
    for _ in range(2):  # The second time, everything is cached.
        for context, new, scores in zip(contexts, continuations, engine.score(contexts, continuations), strict=True):
            expected = oracle_logits(tiny.model, context + new).log_softmax(-1)[len(context) - 1 : -1]
            assert scores == pytest.approx(expected[range(len(new)), new].tolist(), abs=1e-3)


def test_score_takes_strings(llama):
    engine = lamina.load(llama.folder, **EXACT)
    [by_ids] = engine.score([engine.tokenizer.encode("ab")], [engine.tokenizer.encode(" cé")])
    assert engine.score(["ab"], [" cé"]) == [pytest.approx(by_ids, abs=1e-4)]
    assert engine.score([], []) == []


@pytest.mark.parametrize(
    ("contexts", "continuations", "message"),
    [("a", "b", "even for one pair"), (["a"], ["b", "c"], "give pairs"), ([""], ["b"], "context 1 is empty")],
)
def test_score_refuses_what_is_not_pairs(llama, contexts, continuations, message):
    with pytest.raises(lamina.LaminaError, match=message):
        lamina.load(llama.folder).score(contexts, continuations)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"do_sample": True, "temperature": 3, "logit_bias": {4: 3}}])
def test_logprobs_are_the_models_own(llama, options):
    [prompt] = random_prompts(6)
    [done] = lamina.load(llama.folder, **EXACT).generate([prompt], max_new_tokens=7, logprobs=3, **options)
    expected = oracle_logits(llama.model, prompt + done.token_ids).log_softmax(-1)[5:-1]
    for token, entry, row in zip(done.token_ids, done.logprobs, expected, strict=True):
        assert (entry.token_id, entry.logprob) == (token, pytest.approx(row[token].item(), abs=1e-3))
        assert list(entry.top_logprobs) == row.topk(3).indices.tolist()
        assert list(entry.top_logprobs.values()) == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)


@pytest.mark.parametrize(("presence", "frequency"), [(0, 0), (1.5, 0), (0, 0.7), (-2, 0.5)])
def test_bias_and_penalties_follow_openais_formula(llama, presence, frequency):
    prompt = [3, 9, 3, 3]
    options = {"presence_penalty": presence, "frequency_penalty": frequency, "logit_bias": {"3": 4, 9: 4.5, 11: -100}}
    [done] = lamina.load(llama.folder, **EXACT).generate([prompt], max_new_tokens=30, **options)
    counts = torch.zeros(263)
    for token, logits in zip(done.token_ids, oracle_logits(llama.model, prompt + done.token_ids)[3:], strict=False):
        logits[[3, 9, 11]] += torch.tensor([4, 4.5, -100])
        assert token == (logits - frequency * counts - presence * (counts > 0)).argmax()
        counts[token] += 1
