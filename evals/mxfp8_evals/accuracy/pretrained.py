"""A checkpoint's tokenizer, through transformers. Nothing in the checkpoint is run."""

from pathlib import Path
from typing import Any


def tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer  # slow to import

    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises bare Exceptions
        raise ValueError(f"cannot load the tokenizer of {folder}: {error}") from None
