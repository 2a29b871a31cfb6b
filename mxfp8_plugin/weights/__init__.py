"""Holds a served layer's packed weight, and writes it at start-up and in updates."""
