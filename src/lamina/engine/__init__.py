"""From prompts and options to completions: the loop, the scheduler, the sampler, beam search and speculation."""
