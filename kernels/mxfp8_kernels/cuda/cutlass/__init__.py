"""Grouped GEMMs built from CUTLASS's collective builders."""
