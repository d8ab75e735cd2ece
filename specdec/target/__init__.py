"""The model whose output is wanted: loading it, its packed-row pass, and its cache."""

from specdec.chat.encoding import Prompt
from specdec.target.build import prompt_encoder
from specdec.target.cache import Cache
from specdec.target.model import Output, Rows, Target
from specdec.target.network import Tap
from specdec.target.prefix import PrefixCache
