"""A served model's settings, state and fused layers. Nothing from here down imports SGLang."""
