"""Benchmarks and tuning. Private: run them as the docs say, and import nothing from here."""
