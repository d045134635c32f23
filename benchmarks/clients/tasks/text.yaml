include: _questions.yaml
task: lamina_text
output_type: generate_until
doc_to_target: "{{choices[answer]}}"
generation_kwargs:
  until: [".", "\n\n"]
  max_gen_toks: 16
  do_sample: false
metric_list:
  - {metric: exact_match, aggregation: mean, higher_is_better: true}
