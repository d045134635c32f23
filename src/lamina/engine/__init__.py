"""From prompts and options to completions: scheduling, sampling, beams and speculation."""
