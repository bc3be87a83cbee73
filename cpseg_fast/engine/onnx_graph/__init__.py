"""The parts of an exported graph that are written in ONNX itself, because they loop over instances."""
