"""Text to token ids and back: the tokenizer, its chat template, and streamed output."""

from tailrace.text.stream import Detokenizer
from tailrace.text.tokenizer import Tokenizer

__all__ = ["Detokenizer", "Tokenizer"]
