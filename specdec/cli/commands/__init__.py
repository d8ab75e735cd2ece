"""One module for each command. Each builds its inputs, calls the library, and prints."""
