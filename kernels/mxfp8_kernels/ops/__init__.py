"""The public operations. Each checks its arguments and calls a backend."""
