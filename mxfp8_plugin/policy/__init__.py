"""Decides which layers are quantized, in the same way for the server, the CLI and trainers."""
