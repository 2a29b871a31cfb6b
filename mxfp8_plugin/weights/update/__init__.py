"""Checks a weight update before it is written, and records what it wrote."""
