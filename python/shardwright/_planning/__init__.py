"""What the planner is told. Nothing here imports PyTorch."""
