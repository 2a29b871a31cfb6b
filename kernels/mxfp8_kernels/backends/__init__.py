"""The backends: sets of kernels that can run a weight's GEMMs.

To add one, define its `base.Backend` record in a new file and list it in `registry`.
"""
