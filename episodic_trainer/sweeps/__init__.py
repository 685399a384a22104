"""Many runs of one config, over settings and seeds, ranked by a metric."""
