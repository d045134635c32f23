# The questions are model-written. They serve to compare two engines, and say nothing of a model's quality.
dataset_path: json
dataset_kwargs:
  data_files:
    test: benchmarks/clients/tasks/questions.jsonl  # lm_eval must run in the repository's root.
test_split: test
doc_to_text: "Question: {{question}}\nAnswer:"
metadata:
  version: 1
