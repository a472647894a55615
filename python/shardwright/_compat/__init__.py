"""What lets TorchRec's models and scripts, and plain PyTorch models, run as they are."""
