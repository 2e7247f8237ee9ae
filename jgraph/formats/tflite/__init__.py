"""LiteRT's .tflite files."""
