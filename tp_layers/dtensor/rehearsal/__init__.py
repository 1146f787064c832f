"""Inferring a transformers model's plan by running its code on a few tokens, without its weights.

hollow      a copy of the model whose linear layers return noise
recording   one whole run, which shows what each layer's input is computed from
units       the attentions and MLPs in that flow
divisions   the ways to divide each over the ranks
replay      a run as one rank, which must give that rank's part of the recording
search      the first way that passes, for each unit
rest        styles for what is in no unit
"""
