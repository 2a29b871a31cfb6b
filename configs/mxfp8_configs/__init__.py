"""Tuned tile tables, one JSON file per GPU architecture and operation. Private."""
