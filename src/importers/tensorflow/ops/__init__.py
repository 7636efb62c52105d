"""The converters of TensorFlow's ops, by family."""
