"""The tensors of one safetensors file, or of a Hugging Face folder."""

import json
import os
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import torch

from shardwright._checkpoint.objects import DTYPES
from shardwright._core import TensorFile
from shardwright._errors import CheckpointError
from shardwright._interop.dtensors import Part, copy

_PIECE_BYTES = 4 << 20
_MAX_INDEX_BYTES = 100_000_000  # As for a file's header.
_INDEX_SUFFIX = ".safetensors.index.json"


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    file: TensorFile
    name: str
    type_name: str
    shape: tuple[int, ...]

    @property
    def dtype(self) -> torch.dtype:
        if self.type_name not in DTYPES:
            raise CheckpointError(f"{self} has the type {self.type_name}, which is not supported.")
        return DTYPES[self.type_name]

    def __str__(self) -> str:
        return f'"{self.name}" in "{self.path}"'

    def read(self, part: Part, target: torch.Tensor) -> int:
        """Fills `target` a piece at a time, converting. Returns how many bytes it read."""
        size = target.numel() * self.dtype.itemsize
        if size > _PIECE_BYTES:
            cut = next(dimension for dimension, side in enumerate(part) if len(side) > 1)
            half = len(part[cut]) // 2
            sides = part[cut][:half], part[cut][half:]
            return sum(
                self.read((*part[:cut], side, *part[cut + 1 :]), piece)
                for side, piece in zip(sides, target.tensor_split([half], cut), strict=True)
            )
        if size == 0:
            return 0
        piece = torch.empty(size, dtype=torch.uint8, device="cpu")
        count = self.file.read(self.name, [(side.start, side.stop) for side in part], piece.numpy())
        copy(target, piece.view(self.dtype).view(target.shape))
        return count


class WeightFiles:
    """Opens every file, and checks its header."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = _entry_point(Path(path))
        self.tensors: dict[str, StoredTensor] = {}
        self.aliases: dict[str, str] = {}
        """Among other notes: `safetensors.torch.save_model` says here which name it kept."""
        self.header_bytes = 0
        if self.path.suffix != ".json":
            self.tensors = self._open(self.path)
            return
        places = self._read_index()
        files = {file: self._open(self.path.parent / file) for file in sorted({*places.values()})}
        for name, file in places.items():
            if name not in files[file]:
                raise CheckpointError(f'"{self.path}" puts "{name}" in "{file}", which lacks it.')
            self.tensors[name] = files[file][name]

    def _open(self, path: Path) -> dict[str, StoredTensor]:
        file = TensorFile(str(path))
        self.header_bytes += file.header_bytes()
        self.aliases |= file.metadata()
        return {
            name: StoredTensor(path, file, name, type_name, tuple(shape))
            for name, (type_name, shape) in file.tensors().items()
        }

    def _read_index(self) -> dict[str, str]:
        if not self.path.is_file() or self.path.stat().st_size > _MAX_INDEX_BYTES:
            raise CheckpointError(
                f'"{self.path}" is not a file of at most {_MAX_INDEX_BYTES} bytes.'
            )
        try:
            text = self.path.read_bytes()
            index = json.loads(text)
        except (OSError, ValueError, RecursionError) as error:
            raise CheckpointError(f'"{self.path}" cannot be read as JSON: {error}.') from None
        self.header_bytes += len(text)
        places = index.get("weight_map") if isinstance(index, dict) else None
        if not isinstance(places, dict) or not all(isinstance(f, str) for f in places.values()):
            raise CheckpointError(f'"{self.path}" has no "weight_map" from names to files.')
        for file in places.values():
            # Judged by its text: in the hub's cache, every file is a link that leaves the folder.
            if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
                raise CheckpointError(f'"{self.path}" points outside its folder, to "{file}".')
        return places


def _entry_point(path: Path) -> Path:
    """A file itself. In a folder, the model's file or index."""
    if not path.exists():
        raise CheckpointError(
            f'"{path}" does not exist. Pass a file or a folder; for a model on the hub, the one '
            "that huggingface_hub.snapshot_download returns."
        )
    if not path.is_dir():
        return path
    for pattern in "model.safetensors", f"model{_INDEX_SUFFIX}", f"*{_INDEX_SUFFIX}":
        if found := sorted(path.glob(pattern)):
            break
    else:
        found = sorted(path.glob("*.safetensors"))
    if not found and (path / "manifest.json").exists():
        raise CheckpointError(f'"{path}" holds a checkpoint. Read it with load, or export it.')
    if len(found) != 1:
        raise CheckpointError(
            f'"{path}" has no model.safetensors or model{_INDEX_SUFFIX}, and {len(found)} other '
            "files that could be meant. Pass a safetensors file or an index."
        )
    return found[0]
