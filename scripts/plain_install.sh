#!/usr/bin/env bash
# Installs the package as a user does, with no extras, and trains with it outside the checkout:
# plain_install.sh PYTHON TORCH
# The dev extra would hide a missing dependency or file, and holds some versions back.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$1 torch=$2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# From a copy, so that nothing of an earlier build gets into the wheel.
mkdir "$work/source"
cp -R LICENSE README.md pyproject.toml setup.py kernels models recipes tp_layers "$work/source"
find "$work/source" -name '*.so' -delete
"$python" -m venv "$work/env"
"$work/env/bin/pip" install --quiet --no-compile "$torch" "$work/source"
rm -r "$work/source"

cd "$work"
unset PYTHONPATH
env/bin/tp-layers train gpt-tiny --tp 2 --steps 5 --warmup 1 --eval-batches 1 --out run
grep -q '"backend": "shm"' run/metrics.jsonl
env/bin/tp-layers generate run --tokens 8
env/bin/tp-layers export run

# What is imported only when needed: the readers, and transformers with its chat templates.
env/bin/python - <<'END'
import pyarrow.parquet
import transformers

tokenizer = transformers.AutoTokenizer.from_pretrained("run/export")
tokenizer.eos_token = "~"  # bytes have none, and an answer must end in one
tokenizer.save_pretrained("run/export")
turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
pyarrow.parquet.write_table(pyarrow.table({"messages": [turns]}), "chats.parquet")
END
echo '{% for m in messages %}{{ m.role }}: {{ m.content }}; {% endfor %}' > run/export/chat_template.jinja
env/bin/tp-layers eval run/export --data chats.parquet
mkdir data && cp run/loss.png data && echo text > data/a.txt
env/bin/tp-layers prepare data --out tokens
