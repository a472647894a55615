"""`save` and `load`. The core moves the tables; this package adds what PyTorch holds."""
