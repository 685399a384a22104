"""Named arrays over steps: .npz, D4RL and d3rlpy."""
