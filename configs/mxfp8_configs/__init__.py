"""Data: tile tables, cost models, recipes for `mxfp8 eval table`, and the lm-eval task."""
