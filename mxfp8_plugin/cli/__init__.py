"""The `mxfp8` command."""
