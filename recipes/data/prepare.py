"""`tp-layers prepare`."""

import os

from tp_layers.models.device import best_device_type
from tp_layers.models.prepare import prepare_megatron
from tp_layers.recipes.commands import Prepare
from tp_layers.recipes.data.tokenizer import load_tokenizer
from tp_layers.recipes.errors import UserError
from tp_layers.recipes.launch import quiet_megatron


def prepare(command: Prepare) -> int:
    prefix = command.out.removesuffix(".bin").removesuffix(".idx")
    if not command.data:
        raise UserError("name the file or folder to prepare")
    if os.path.basename(prefix) in ("", ".", ".."):
        example = os.path.join(prefix, "tokens")
        raise UserError(f"--out is the start of the files' names, such as {example}")
    quiet_megatron()
    prepare_megatron(best_device_type())
    from tp_layers.recipes.data import corpus

    tokenizer = load_tokenizer(command.tokenizer)
    count = corpus.prepare(command.data, prefix, tokenizer, command.field, replace=False)
    print(f"wrote {count:,} tokens to {prefix}.bin and {prefix}.idx")
    return 0
