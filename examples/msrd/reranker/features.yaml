version: msrd-reranker-1
features:
  - {name: input_ids, op: text_pair, inputs: [request.query, item.title, item.overview], maxLength: 128}
  - {name: attention_mask, op: token_mask, input: input_ids}
  - {name: token_type_ids, op: token_types, input: input_ids}
