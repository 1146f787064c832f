import itertools
import json

import pytest
import tokenizers

from tp_layers.recipes.data import corpus
from tp_layers.recipes.data.tokenizer import load_tokenizer

BYTES = load_tokenizer("bytes")


@pytest.fixture
def prepared(tmp_path_factory):
    """The corpus that a file or folder becomes."""

    def prepare(path, tokenizer=BYTES, field="text"):
        prefix = str(tmp_path_factory.mktemp("prepared") / "tokens")
        corpus.prepare(str(path), prefix, tokenizer, field)
        return corpus.open_corpus(prefix, tokenizer)

    return prepare


@pytest.fixture
def text_of(prepared):
    return lambda path, field="text": bytes(prepared(path, field=field).tokens.tolist()).decode()


@pytest.fixture
def write_tokenizer(tmp_path):
    """Bytes, then <s>, </s> and <end> as 256 to 258, with these settings."""
    folders = (tmp_path / f"tokenizer {number}" for number in itertools.count())

    def write(folder=None, **settings):
        BYTES.save(folder := folder or next(folders))
        inner = tokenizers.Tokenizer.from_file(file := str(folder / "tokenizer.json"))
        inner.add_special_tokens(["<s>", "</s>", "<end>"])
        inner.post_processor = tokenizers.processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", 256)]
        )
        inner.save(file)
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", **settings}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        return folder

    return write
