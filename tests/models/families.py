"""Tiny models of current families, saved as the hub's checkpoints are."""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path

from tests.tiny import tiny_tokenizer

TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")


def add_template(folder, name):
    """Give the folder a real chat template. Gemma 4's marks of a thought are special tokens, as in the real one."""
    tiny_tokenizer().save_pretrained(folder)
    shutil.copy(TEMPLATES / f"{name}.jinja", folder / "chat_template.jinja")
    special = ["<|channel>", "<channel|>"] if name == "gemma4" else []
    edit(folder / "tokenizer_config.json", bos_token="<|system|>", extra_special_tokens=special)
    return folder


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
