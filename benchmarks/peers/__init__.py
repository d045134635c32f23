"""Lamina against transformers, llama.cpp and CTranslate2. `make bench-peers` runs it."""
