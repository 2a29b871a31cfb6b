"""Claims a launch for mxfp8 and checks its flags, before any model is built."""
