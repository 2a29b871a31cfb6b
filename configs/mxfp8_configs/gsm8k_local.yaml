# An lm-eval task for train.jsonl and test.jsonl in the current folder. Its prompt, patterns and
# filter names match lm-eval's own `gsm8k`, so that the scores compare with published ones.
task: gsm8k_local
metadata: {version: 1}

dataset_path: json
dataset_kwargs:
  data_files: {train: train.jsonl, test: test.jsonl}
fewshot_split: train
test_split: test

num_fewshot: 5
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_target: answer
output_type: generate_until
generation_kwargs: {until: ["Question:", "</s>", "<|im_end|>"], do_sample: false, temperature: 0, max_gen_toks: 256}

filter_list:
  - name: strict-match
    filter:
      - {function: regex, regex_pattern: '#### (-?[0-9.,]+)'}
      - {function: take_first}
  - name: flexible-extract
    filter:
      - {function: regex, regex_pattern: '-?[$0-9.,]{2,}|-?[0-9]+', group_select: -1}
      - {function: take_first}
metric_list:
  - metric: exact_match
    aggregation: mean
    higher_is_better: true
    regexes_to_ignore: [',', '\$', '(?s).*#### ', '\.$']
