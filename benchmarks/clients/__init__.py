"""lm-evaluation-harness and guidellm against `lamina serve`. `make test-clients` runs it."""
