"""Types and helpers that every kernel shares."""
