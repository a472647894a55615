"""Collections of tables, their configs and their optimizers, in one process on plain PyTorch."""
