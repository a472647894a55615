"""Weights to and from other libraries: DTensors, safetensors files, TorchRec's checkpoints."""
