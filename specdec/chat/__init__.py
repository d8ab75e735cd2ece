"""Turns text, chats and images into a prompt's tokens."""
