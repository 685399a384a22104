"""Episode files. `reading` and `writing` are the way in, and `finding` lists the formats.

A format has a folder of its own, or a module if it is small. The other modules decode what several share.
"""
