"""With `batch_invariant`, a request's logits are the same bits whatever else runs, was cached, or cuts its prompt."""

import pytest
import torch
from families import DISTINCT, write_family
from support import random_prompts

import lamina

OPTIONS = {"max_new_tokens": 6, "output_logits": True, "batch_invariant": True}


def check_invariance(folder, **settings):
    prompt, *others = random_prompts(141, 3, 70, 19, *[5] * 14)
    [alone] = lamina.load(folder, **settings).generate([prompt], **OPTIONS)
    engine = lamina.load(folder, **settings)
    engine.generate([prompt[:100]], max_new_tokens=2)  # These keys were rounded otherwise, and must not be taken.
    results = [engine.generate([*others, prompt], **OPTIONS)[-1]]
    results += [
        engine.generate([prompt], **OPTIONS, reuse_prefix=False, prefill_chunk_size=size)[0] for size in (1, 50)
    ]
    engine.generate([prompt[:77]], **OPTIONS)
    results += engine.generate([prompt], **OPTIONS)
    results += engine.generate([prompt], **OPTIONS, bucket_size=16)
    for done in results:
        assert torch.equal(done.logits, alone.logits)


@pytest.mark.parametrize("family", DISTINCT)
def test_every_family(tmp_path, family):
    write_family(tmp_path, family).bfloat16().save_pretrained(tmp_path)
    check_invariance(tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {"dtype": "float32"},
        {"dtype": "float16", "kv_dtype": "int8"},
        {"quant": "int8", "kv_dtype": "fp8"},
        {"quant": "fp8"},
        {"quant": "nvfp4"},
        {"mode": "eager"},
        {"model_impl": "transformers"},
    ],
    ids=str,
)
def test_every_format_and_path(tmp_path, settings):
    write_family(tmp_path, "qwen2")
    check_invariance(tmp_path, **settings)


def test_on_a_gpu(llama, gpu):
    check_invariance(llama.folder, device="cuda")


def test_a_seed_turns_it_on(llama):
    engine = lamina.load(llama.folder, dtype="bfloat16")
    prompts = random_prompts(*range(30, 46))
    options = {"do_sample": True, "seed": 6, "max_new_tokens": 8, "output_logits": True}
    for prompt, together in zip(prompts, engine.generate(prompts, **options), strict=True):
        assert torch.equal(engine.generate([prompt], **options)[0].logits, together.logits)
