"""Imported once by the fork server, after `preload`: what every job would import for itself."""

import gc
import importlib

for name in (
    "commands",  # and with it pytest, which a child imports again as its parent's main module
    "filelock",
    "matplotlib.backends.backend_agg",
    "pydoc_data.topics",
    "tp_layers.recipes.bench.command",
    "tp_layers.recipes.checkpoint.export",
    "tp_layers.recipes.cli",
    "tp_layers.recipes.inference",
    "tp_layers.recipes.train.command",
    "tp_layers.recipes.verify.command",
    "transformers.generation.logits_process",
    "transformers.models.mistral.configuration_mistral",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
):
    importlib.import_module(name)

gc.freeze()  # or a child's first full collection would copy every page that it shares
