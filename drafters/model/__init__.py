"""Drafts with a smaller language model, as it was published or adapted to its target."""

from drafters.model.drafter import ModelDrafter
