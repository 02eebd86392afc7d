outputs:
  - {name: logit, tensor: logits}
