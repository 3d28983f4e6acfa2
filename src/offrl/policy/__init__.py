"""A trained policy: its file, the one function by which it acts, and ONNX."""
