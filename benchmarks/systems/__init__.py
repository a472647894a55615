"""The systems under test, named as "module:Class" so that only their workers import them."""

OURS = "shardwright:Shardwright"
TORCHREC = "torchrec:TorchRec"
FBGEMM = "fbgemm:Fbgemm"
PYTORCH = "pytorch:PyTorch"
BARE_SEND = "gloo:BareSend"
