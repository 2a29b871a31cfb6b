"""Chooses tile shapes, from measured tables or a cost model."""
