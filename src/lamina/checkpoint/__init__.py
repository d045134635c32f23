"""Finding a model's files, and reading its config, tokenizer and weights."""
