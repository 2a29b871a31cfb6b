"""The subcommands of `mxfp8` that work on checkpoints."""
