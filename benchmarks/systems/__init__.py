"""The systems under test, named as "module:Class" so that only their workers import them."""

from pathlib import Path

OURS = "shardwright:Shardwright"
SSD = "devices:OnSsd"
EMULATED_CUDA = "devices:OnEmulatedCuda"
TORCHREC = "torchrec:TorchRec"
FBGEMM = "fbgemm:Fbgemm"
PYTORCH = "pytorch:PyTorch"
BARE_SEND = "gloo:BareSend"

# Not the temporary folder, which may be in memory.
SSD_DIR = Path(__file__).resolve().parents[2] / "bench-results"
