"""A tokenizer for the seeded checkpoints, with a token for each byte."""

from tokenizers.pre_tokenizers import ByteLevel
from transformers import Qwen2Tokenizer

_CHAT = (
    "{{ strftime_now('%Y') }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def add_tokenizer(folder):
    vocabulary = {symbol: index for index, symbol in enumerate(sorted(ByteLevel.alphabet()))}
    tokenizer = Qwen2Tokenizer(vocab=vocabulary, merges=[], chat_template=_CHAT)
    tokenizer.save_pretrained(folder)
    return tokenizer
