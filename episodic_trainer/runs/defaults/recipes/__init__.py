"""The ways to learn an environment. Each is a few ordinary bindings, some of which follow from a `Task`."""
