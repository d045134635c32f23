"""llama.cpp's files. Each holds a whole model: its config, its tokenizer and its tensors."""
