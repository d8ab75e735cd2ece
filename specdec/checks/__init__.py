"""Checks that a drafter, a gate or this machine keeps decoding lossless."""
