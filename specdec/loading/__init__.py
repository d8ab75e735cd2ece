"""Loads a target, and saves a quantised copy of one."""
