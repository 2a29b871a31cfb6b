"""Hooks around SGLang's building and first loading of a model."""
