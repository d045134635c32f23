"""The `openai` package as the client, and transformers as the oracle."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from serving import HELLO, serving
from support import EXACT, byte_tokenizer, oracle_logits, random_prompts
from tokenizers import normalizers

import lamina

TOKENIZER = byte_tokenizer()
GREEDY = {"temperature": 0, "max_tokens": 12}
ENDLESS = {"extra_body": {"ignore_eos": True, "return_token_ids": True}}
SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green"]}, "count": {"type": "integer", "minimum": 0, "maximum": 9}},
    "required": ["colour", "count"],
    "additionalProperties": False,
}


def greedy_tokens(model, prompt, count=12):
    return model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)[0, len(prompt) :].tolist()


def chat_prompt(messages=HELLO):
    return TOKENIZER.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def test_a_completion_is_transformers(server, llama):
    expected = greedy_tokens(llama.model, TOKENIZER.encode("Hello"))
    answer = server.complete(**GREEDY, **ENDLESS)
    (choice,) = answer.choices
    assert choice.token_ids == expected
    assert choice.text == TOKENIZER.decode(expected, skip_special_tokens=True)
    assert (answer.object, answer.model, choice.finish_reason) == ("text_completion", "tiny", "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens, answer.usage.total_tokens) == (5, 12, 17)


def test_a_chat_is_transformers(server, llama):
    expected = greedy_tokens(llama.model, chat_prompt())
    answer = server.chat(**GREEDY, **ENDLESS)
    openai.types.chat.ChatCompletion.model_validate(answer.to_dict())
    assert answer.choices[0].token_ids == expected
    assert answer.choices[0].message.content == TOKENIZER.decode(expected, skip_special_tokens=True)
    assert answer.usage.prompt_tokens == len(chat_prompt())


def test_streams_add_up_to_the_whole_answers(server):
    fields = {"n": 3, "seed": 5, "max_tokens": 20}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    for create, of_whole, of_chunk in [
        (server.complete, lambda choice: choice.text, lambda choice: choice.text),
        (server.chat, lambda choice: choice.message.content, lambda choice: choice.delta.content or ""),
    ]:
        whole = create(**fields)
        *chunks, last = create(**fields, **streamed)
        for choice in whole.choices:
            own = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
            assert "".join(map(of_chunk, own)) == of_whole(choice)
            assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        assert len({of_whole(choice) for choice in whole.choices}) == 3
        assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
        assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}


def test_a_seeded_answer_is_the_same_in_a_crowd(llama):
    def ask(seed):
        (choice,) = server.complete("ab" * (1 + seed), seed=seed, max_tokens=24, logprobs=0).choices
        return choice.text, choice.logprobs.token_logprobs

    with serving(lamina.load(llama.folder)) as server, ThreadPoolExecutor(12) as pool:
        assert list(pool.map(ask, range(24))) == list(map(ask, range(24)))


def test_a_batch_of_token_ids_has_n_choices_for_each_prompt(server, llama):
    prompts = random_prompts(3, 9, 5, vocab=256)
    answer = server.complete(prompts, n=2, **GREEDY, **ENDLESS)
    assert [choice.index for choice in answer.choices] == list(range(6))
    expected = [greedy_tokens(llama.model, prompt) for prompt in prompts for _ in range(2)]
    assert [choice.token_ids for choice in answer.choices] == expected
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (17, 72)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 3])
def test_an_echo_has_the_prompts_logprobs(server, llama, stream, max_tokens):
    prompt = TOKENIZER.encode("Some words")
    tokens = prompt + greedy_tokens(llama.model, prompt)[:max_tokens]
    expected = oracle_logits(llama.model, tokens[:-1]).log_softmax(-1)
    answer = server.complete("Some words", echo=True, logprobs=2, temperature=0, max_tokens=max_tokens, stream=stream)
    choices = [chunk.choices[0] for chunk in answer] if stream else answer.choices

    def column(name):
        return [value for choice in choices for value in getattr(choice.logprobs, name)]

    assert "".join(choice.text for choice in choices) == TOKENIZER.decode(tokens)
    assert column("tokens")[:10] == list("Some words")
    assert column("text_offset")[:11] == list(range(min(11, len(tokens))))
    assert column("token_logprobs")[0] is column("top_logprobs")[0] is None
    chosen = expected[range(len(expected)), tokens[1:]].tolist()
    assert column("token_logprobs")[1:] == pytest.approx(chosen, abs=1e-4)
    best = [max(top.values()) for top in column("top_logprobs")[1:]]
    assert best == pytest.approx(expected.amax(-1).tolist(), abs=1e-4)


def test_offsets_pass_over_what_the_tokenizer_drops(llama):
    engine = lamina.load(llama.folder)
    engine.tokenizer.backend_tokenizer.normalizer = normalizers.Replace("#", "")
    with serving(engine) as server:
        (choice,) = server.complete("a#b c", echo=True, logprobs=0, max_tokens=1).choices
    assert choice.logprobs.text_offset == [0, 2, 3, 4, 5]


def test_a_chats_logprobs_spell_out_the_bytes_of_split_characters(server, llama):
    server.will_say("é☃")
    (choice,) = server.chat(logprobs=True, top_logprobs=3, temperature=0).choices
    entries = choice.logprobs.content[:5]
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == choice.message.content == "é☃"
    tokens = TOKENIZER.encode("é☃")
    expected = oracle_logits(llama.model, chat_prompt() + tokens[:-1])[-5:].log_softmax(-1)
    assert [entry.logprob for entry in entries] == pytest.approx(expected[range(5), tokens].tolist(), abs=1e-4)
    tops = [top.logprob for entry in entries for top in entry.top_logprobs]
    assert tops == pytest.approx(expected.topk(3).values.flatten().tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("fields", "text", "reason"),
    [
        ({}, "one, two", "stop"),
        ({"stop": ", t"}, "one", "stop"),
        ({"stop": ["x", "tw"]}, "one, ", "stop"),
        ({"max_completion_tokens": 4}, "one,", "length"),
        ({"max_tokens": 20, "extra_body": {"ignore_eos": True}}, "one, two", "length"),
    ],
)
def test_an_answer_ends_where_it_should(server, fields, text, reason):
    server.will_say("one, two")
    choices = [chunk.choices[0] for chunk in server.chat(stream=True, **fields)]
    assert choices[0].delta.role == "assistant"
    assert ("".join(choice.delta.content or "" for choice in choices), choices[-1].finish_reason) == (text, reason)


def test_a_bias_and_a_penalty_reach_the_engine(server):
    a, b = TOKENIZER.encode("ab")
    biases = {str(a): 100, str(b): 90}
    assert server.complete(logit_bias=biases, **GREEDY).choices[0].text == "a" * 12
    assert "b" in server.complete(logit_bias=biases, frequency_penalty=2, **GREEDY).choices[0].text


def test_an_answer_follows_its_schema(server):
    response_format = {"type": "json_schema", "json_schema": {"name": "x", "strict": True, "schema": SCHEMA}}
    for choice in server.chat(response_format=response_format, n=4, seed=0).choices:
        value = json.loads(choice.message.content)
        assert list(value) == ["colour", "count"]
        assert (value["colour"] in ("red", "green"), value["count"] in range(10)) == (True, True)


def test_the_templates_variables_and_parts_of_text_reach_the_prompt(llama):
    engine = lamina.load(llama.folder)
    engine.tokenizer.chat_template = "{{ greeting }}{% for m in messages %}|{{ m.role }}:{{ m.content }}{% endfor %}"
    messages = [
        {"role": "developer", "content": "{{ 7 * 7 }}"},
        {"role": "user", "content": [{"type": "text", "text": "b"}]},
    ]
    variables = {"chat_template_kwargs": {"greeting": "{{ 2 * 3 }}"}}
    with serving(engine) as server:
        tokens = server.json("/tokenize", {"messages": messages, **variables})["tokens"]
        assert server.json("/detokenize", {"tokens": tokens}) == {"prompt": "{{ 2 * 3 }}|system:{{ 7 * 7 }}|user:b"}
        assert server.chat(messages, max_tokens=1, extra_body=variables).usage.prompt_tokens == len(tokens)


def test_a_chat_without_a_limit_may_fill_the_context(llama):
    with serving(lamina.load(llama.folder, max_cache_len=64)) as server:
        assert server.chat(**ENDLESS).usage.total_tokens == 64
        with pytest.raises(openai.BadRequestError, match="maximum context length is 64") as refusal:
            server.chat(max_tokens=60)
    assert refusal.value.code == "context_length_exceeded"


def test_a_model_without_a_tokenizer_takes_token_ids(mistral):
    with serving(lamina.load(mistral.folder, **EXACT)) as server:
        (choice,) = server.complete([1, 2, 3], logprobs=1, echo=True, **GREEDY, **ENDLESS).choices
        assert choice.token_ids == greedy_tokens(mistral.model, [1, 2, 3])
        assert choice.logprobs.tokens[0] == "token_id:1"
        for create in (server.complete, server.chat):
            with pytest.raises(openai.BadRequestError, match="no tokenizer"):
                create()


def test_the_other_routes(server):
    assert [model.id for model in server.openai.models.list()] == [server.openai.models.retrieve("tiny").id] == ["tiny"]
    assert server.json("/health") == {"status": "ok"}
    expected = {"tokens": TOKENIZER.encode("né"), "count": 3, "max_model_len": 4096}
    assert server.json("/tokenize", {"prompt": "né"}) == expected
    with pytest.raises(openai.NotFoundError, match="use tiny"):
        server.openai.chat.completions.create(model="another", messages=HELLO)
    assert "/v1/completions" in server.json("/v1/embeddings", {}, status=404)["error"]["message"]
    assert server.request("/v1/completions").status == 405


def test_the_metrics_count_what_was_done(llama):
    with serving(lamina.load(llama.folder)) as server:
        usages = [server.complete("a" * 200, stream=False, **GREEDY, **ENDLESS).usage for _ in range(2)]
        cached = [usage.prompt_tokens_details.cached_tokens for usage in usages]
        assert cached[0] == 0 < cached[1] == server.metric("prefix_cache_hit_tokens_total")
        server.wait_until_idle()
        expected = {"prompt_tokens_total": 400, "generated_tokens_total": 24, "time_to_first_token_seconds_count": 2}
        expected |= {"time_between_output_tokens_seconds_count": 22, "request_latency_seconds_count": 2}
        assert {name: server.metric(name) for name in expected} == expected
        assert server.metric("http_requests_total", route="/v1/completions", status="200") == 2
        assert server.metric("cache_bytes") == server.engine.stats.cache_bytes > 0


def test_fields_that_change_nothing_are_accepted(server):
    harmless = {"user": "u", "best_of": 1, "suffix": "", "stop": None, "logit_bias": {}, "top_p": 1, "n": 1.0}
    assert server.complete(**harmless, **GREEDY).choices[0].text == server.complete(**GREEDY).choices[0].text
