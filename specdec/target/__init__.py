"""The model whose output is wanted: loading it, its packed-row pass, and its cache."""

from specdec.target.cache import Cache
from specdec.target.load import prompt_encoder
from specdec.target.model import Output, Rows, Target
from specdec.target.network import Tap
from specdec.target.prefix import PrefixCache
from specdec.target.text import Prompt

__all__ = [
    "Cache",
    "Output",
    "PrefixCache",
    "Prompt",
    "Rows",
    "Tap",
    "Target",
    "prompt_encoder",
]
