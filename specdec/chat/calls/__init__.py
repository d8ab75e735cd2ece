"""The syntaxes in which models call tools: how each is written, read and enforced."""
