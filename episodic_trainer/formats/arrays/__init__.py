"""Named arrays over steps: .npz, D4RL, d3rlpy, zarr, robomimic, `imitation` and pickles."""
