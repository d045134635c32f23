"""Tiny checkpoints written by transformers, and transformers as the oracle for them."""

from copy import deepcopy

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from lamina.backends.cuda.machine import Gpu

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
EXACT = {"dtype": "float32", "kv_dtype": "float32"}
TOLERANCE = 2e-4
MODES = ["graph", "eager"]
QUICK = ["--input-length", "6", "--output-length", "3", "--num-iterations", "2"]  # for `lamina bench`
H100 = Gpu((9, 0), 132, 227 * 1024)
FIXTURE_TOKENS = [7 * place % 31 for place in range(24)]  # whose logits fixtures/makers has

# No size is a multiple of a vector, a panel or a tile.
ODD_SIZES = {
    "vocab_size": 263,
    "hidden_size": 42,
    "intermediate_size": 75,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 10,
}
VISION = {"depth": 1, "num_hidden_layers": 1, "num_heads": 2, "num_attention_heads": 2, "deepstack_visual_indexes": []}
VISION |= dict.fromkeys(["hidden_size", "embed_dim", "intermediate_size", "out_hidden_size"], 16)
NO_SPECIAL_TOKENS = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}


def random_model(model_type, seed=0, **fields):
    """A float32 model with every weight random: norms and biases at their defaults would hide faults."""
    config = transformers.AutoConfig.for_model(model_type, **deepcopy(NO_SPECIAL_TOKENS | fields))
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:  # It exists only inside a multimodal model.
        config = wrapper_config(model_type.removesuffix("_text"), config)
    return randomized(config, seed)


def wrapper_config(model_type, text_config):
    """With a vision tower that is next to nothing."""
    config = transformers.AutoConfig.for_model(model_type, text_config=text_config.to_dict(), **NO_SPECIAL_TOKENS)
    config.tie_word_embeddings = getattr(text_config, "tie_word_embeddings", False)
    if config.vision_config:
        config.vision_config.update(
            {name: size for name, size in VISION.items() if hasattr(config.vision_config, name)}
        )
    return config


def randomized(config, seed=0):
    torch.manual_seed(seed)
    # transformers 5.17's eager Falcon adds ALiBi twice.
    attention = "sdpa" if getattr(config, "alibi", False) else "eager"
    auto = (
        transformers.AutoModelForImageTextToText
        if hasattr(config, "text_config")
        else transformers.AutoModelForCausalLM
    )
    model = auto.from_config(config, attn_implementation=attention, experts_implementation="eager", dtype=torch.float32)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() > 1:
                parameter.normal_(0, parameter.shape[-1] ** -0.5)
            else:
                parameter.normal_(1.0 if name.endswith(("weight", "router.scale", "expert_scale")) else 0.0, 0.2)
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_(0, 0.1)
            elif name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.5)
            elif name.endswith("tid2eid"):
                buffer.copy_(torch.rand(len(buffer), config.num_local_experts).argsort()[:, : buffer.shape[1]])
    return model.eval()


def write_checkpoint(folder, model_type="llama", seed=0, tokenizer=False, **fields):
    """Saves a random model in `folder`, and returns it as the oracle."""
    model = random_model(model_type, seed, **fields)
    model.save_pretrained(folder)
    if tokenizer:
        byte_tokenizer().save_pretrained(folder)
    return model


def byte_tokenizer():
    """One token for each byte, and 256 to end a turn."""
    vocab = {char: index for index, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}assistant: "
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", chat_template=template)


def core_of(engine):
    """The one place where the tests reach behind the public API."""
    return engine._core


def formats_of(engine):
    """Each matrix's scheme, by its module's name."""
    return {name: weight.scheme.name for weight in core_of(engine).loaded.weight_store.packed for name in weight.names}


def on_this_thread(engine):
    """So that a PyTorch mode, which holds for one thread, sees the engine's steps."""
    core_of(engine).worker.inline = True
    return engine


def cache_tensors(engine):
    return [tensor for layer in core_of(engine).cache_manager.cache.layers for tensor in layer.tensors()]


def random_prompts(*lengths, vocab=ODD_SIZES["vocab_size"], seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(vocab, (length,), generator=generator).tolist() for length in lengths]


def forcing(tokens):
    """Options with which any model generates these tokens, for one prompt."""
    starts = []

    def processor(ids, scores):
        starts.append(ids.shape[1])
        return torch.zeros_like(scores).index_fill(1, torch.tensor(tokens[ids.shape[1] - min(starts)]), 100)

    return {"logits_processor": processor, "max_new_tokens": len(tokens)}


@torch.no_grad()
def oracle_logits(model, token_ids):
    """[len, vocab], with no cache and no batch."""
    return model(torch.tensor([token_ids]), use_cache=False).logits[0].float()


def relative_error(actual, expected):
    """The largest difference at any step, relative to that step's largest logit. NaN counts as infinite."""
    assert actual.shape == expected.shape
    errors = (actual.float() - expected).abs().amax(-1) / expected.abs().amax(-1)
    return errors.nan_to_num(torch.inf).max().item()


def assert_matches(engine, model, prompts, tolerance=TOLERANCE, **options):
    """Generates, and holds the logits at every step of every row against the oracle's. Returns the completions."""
    options = {"max_new_tokens": 8, "ignore_eos": True} | options
    completions = engine.generate(prompts, output_logits=True, **options)
    copies = options.get("num_return_sequences", 1)
    for prompt, done in zip([prompt for prompt in prompts for _ in range(copies)], completions, strict=True):
        expected = oracle_logits(model, prompt + done.token_ids[:-1])[len(prompt) - 1 :]
        assert relative_error(done.logits, expected) <= tolerance
    return completions
