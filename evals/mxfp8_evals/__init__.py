"""Accuracy evaluations, benchmarks and the tuner. Use them as commands: this is no public API."""
