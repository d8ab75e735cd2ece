verify_ms: {1: 20, 4: 24, 16: 60}
draft_ms: {1: 2, 8: 16} # by width; optional
