"""Runs SGLang's weight updates as transactions."""
