"""Joins drafters into one tree of their likeliest tokens."""

from drafters.mix.drafter import MixDrafter
