"""Which layers are quantized, for the server, the commands and trainers alike."""
