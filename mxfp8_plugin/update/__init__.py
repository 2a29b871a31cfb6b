"""Finding out, before anything is written, whether an update suits the live model."""
