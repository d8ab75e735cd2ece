"""An OpenAI-compatible server: a thin layer over `Engine`. It needs the extra `serve`."""
