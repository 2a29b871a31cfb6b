"""The SGLang plugin. Private: it is used through SGLang's flags and the MXFP8_* settings."""
