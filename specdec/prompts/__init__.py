"""Reads prompts from files and data sets."""

from specdec.prompts.reading import read_prompts, select_prompts
from specdec.prompts.rows import Conversation
