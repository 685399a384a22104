"""TFRecord files and the `tf.train.Example`s in them, without TensorFlow."""
