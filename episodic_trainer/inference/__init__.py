"""The predictor's runtime, which needs no TensorFlow."""
