"""One engine in a process of its own. It reads a line with a count of new tokens, generates greedily, and answers."""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from harness import Marks

from peers import convert


class Job(NamedTuple):
    model: str
    prompts: list[list[int]]
    capacity: int
    threads: int


# From a count of new tokens, to each row's first token and the seconds at which all rows had their first, second...
Generate = Callable[[int], tuple[list[int], list[float]]]


def lamina_engine(job: Job, kind: str | None = None, **settings: Any) -> Generate:
    """In lockstep, as `lamina bench` and the peers run: no row decodes before all are prefilled.

    With `kind`, it loads llama.cpp's file of that type.
    """
    from lamina.config import Settings
    from lamina.engine.core import EngineCore
    from lamina.loader.open import open_model

    settings |= {"threads": job.threads, "max_cache_len": job.capacity}
    model = convert.for_llama_cpp(job.model, kind) if kind else job.model
    core = EngineCore(open_model(model, Settings.of(settings)), lockstep=True)
    core.load()

    def generate(new: int) -> tuple[list[int], list[float]]:
        rows = list(core.generate(job.prompts, {"max_new_tokens": new, "ignore_eos": True, "reuse_prefix": False}))
        return [row.token_ids[0] for row in rows], np.max([row.token_times for row in rows], axis=0).tolist()

    return generate


def transformers_engine(job: Job, dtype: str, compiled: bool = False) -> Generate:
    model = transformers.AutoModelForCausalLM.from_pretrained(job.model, dtype=getattr(torch, dtype))
    ids, how = torch.tensor(job.prompts), {"attention_mask": torch.ones(len(job.prompts), len(job.prompts[0]))}
    if compiled:  # Its decode step, as `generate` does by itself on a GPU.
        how["compile_config"] = transformers.CompileConfig(fullgraph=True, dynamic=False, mode="default")
        how["compile_config"]._compile_all_devices = True
        how["past_key_values"] = transformers.StaticCache(model.config, job.capacity)

    def generate(new: int) -> tuple[list[int], list[float]]:
        if compiled:
            how["past_key_values"].reset()
        marks = Marks()
        rows = model.generate(ids, max_new_tokens=new, eos_token_id=None, do_sample=False, streamer=marks, **how)
        return rows[:, ids.shape[1]].tolist(), marks.marks

    return generate


def llama_cpp_engine(job: Job, kind: str, flash: bool) -> Generate:
    import llama_cpp as lib

    lib.llama_backend_init()
    model = lib.llama_model_load_from_file(
        bytes(convert.for_llama_cpp(job.model, kind)), lib.llama_model_default_params()
    )
    rows, length, how = len(job.prompts), len(job.prompts[0]), lib.llama_context_default_params()
    how.n_ctx, how.n_batch, how.n_seq_max = rows * job.capacity, rows * length, rows
    how.n_threads, how.n_threads_batch, how.flash_attn_type = job.threads, job.threads, int(flash)
    context, batch = lib.llama_init_from_model(model, how), lib.llama_batch_init(rows * length, 0, 1)
    vocab = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(model))

    def step(tokens: list[list[int]], start: int) -> list[int]:
        count = len(tokens[0])
        batch.n_tokens = rows * count
        for index in range(rows * count):
            row, place = divmod(index, count)
            batch.token[index], batch.pos[index] = tokens[row][place], start + place
            batch.n_seq_id[index], batch.seq_id[index][0], batch.logits[index] = 1, row, place == count - 1
        if lib.llama_decode(context, batch):
            raise RuntimeError("llama_decode failed")
        last = (lib.llama_get_logits_ith(context, (row + 1) * count - 1) for row in range(rows))
        return [int(np.ctypeslib.as_array(logits, [vocab]).argmax()) for logits in last]

    def generate(new: int) -> tuple[list[int], list[float]]:
        lib.llama_memory_clear(lib.llama_get_memory(context), False)
        started = time.perf_counter()
        first = tokens = step(job.prompts, 0)
        marks = [time.perf_counter() - started]
        for position in range(length, length + new - 1):
            tokens = step([[token] for token in tokens], position)
            marks.append(time.perf_counter() - started)
        return first, marks

    return generate


def ctranslate2_engine(job: Job, kind: str, packed: bool = False) -> Generate:
    os.environ["CT2_USE_EXPERIMENTAL_PACKED_GEMM"] = os.environ["CT2_USE_MKL"] = str(int(packed))
    import ctranslate2

    generator = ctranslate2.Generator(
        str(convert.for_ctranslate2(job.model)), compute_type=kind, intra_threads=job.threads
    )
    prompts = list(map(transformers.AutoTokenizer.from_pretrained(job.model).convert_ids_to_tokens, job.prompts))

    def generate(new: int) -> tuple[list[int], list[float]]:
        started, marks = time.perf_counter(), dict[int, float]()
        rows = generator.generate_batch(
            prompts,
            max_length=new,
            end_token=[],
            include_prompt_in_result=False,
            callback=lambda step: marks.update({step.step: time.perf_counter() - started}),
        )
        return [row.sequences_ids[0][0] for row in rows], list(marks.values())

    return generate


ENGINES: dict[str, Callable[..., Generate]] = {
    "Lamina": lamina_engine,
    "transformers": transformers_engine,
    "llama.cpp": llama_cpp_engine,
    "CTranslate2": ctranslate2_engine,
}

if __name__ == "__main__":
    engine, settings, fields = json.loads(input())
    torch.set_num_threads((job := Job(*fields)).threads)
    generate = ENGINES[engine](job, **settings)
    for line in sys.stdin:
        print(json.dumps(generate(int(line))), flush=True)
