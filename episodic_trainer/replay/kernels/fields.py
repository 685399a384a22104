"""The columns of the table that has a row for each bucket. Row 0 is the root's.

This module needs no Numba. That it names `support.compiled` makes a change here renew the cached kernels.
"""

PARENT = 0
COUNT = 1  # The rows beneath the bucket.
URGENCY = 2  # Of siblings, the highest loses a row first; of equals, the one with the lowest stamp.
STAMP = 3  # When its count last changed. The root's is the clock.

# A branch keeps its children that have rows in a pairing heap. In these links, 0 stands for none.
TOP = 4  # The child that loses a row first.
BELOW, NEXT, BEFORE = 5, 6, 7  # In its parent's heap: the first under it, and its neighbours in their list.

START, SIZE = 8, 9  # A leaf's segment of the array of slots.
FIRST, HELD = 10, 11  # Its queue, within that segment.
LOSS, LINK = 12, 13  # During an addition: the rows that it gives up, and the next leaf that gives up any.
N_FIELDS = 14

WIDTH = 16  # The cells in a block of a sum tree.
