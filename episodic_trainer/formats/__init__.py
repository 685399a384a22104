"""Episode files. `read` and `write` are the way in, and `discovery.readers` lists the formats.

Each format has a folder. `io`, `rows` and `tfrecord` decode what several share.
"""
