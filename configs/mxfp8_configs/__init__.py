"""Data: tuned tile tables, recipes for `mxfp8 eval table`, and the lm-eval task."""
