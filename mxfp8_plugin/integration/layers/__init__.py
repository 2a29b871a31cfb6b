"""The quantization config, and the methods that it gives SGLang's layers."""
