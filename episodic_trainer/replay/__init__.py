"""Where rows wait to be drawn: storage, buckets, priorities and mixing."""
