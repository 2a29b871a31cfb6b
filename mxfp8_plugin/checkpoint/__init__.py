"""Reads and writes checkpoints without SGLang, and never unpickles or runs their contents."""
