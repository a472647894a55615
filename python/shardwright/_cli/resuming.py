"""`--out` and `--resume`: whether a folder's checkpoint may be carried on, or would be lost."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from shardwright._cli.job import Job
from shardwright._errors import ConfigError

if TYPE_CHECKING:
    from shardwright._cli.saved_model import SavedModel

_CHECKPOINT_FILE = "manifest.json"
_EXPORT_FILE = "model.safetensors"
_OR_START_OVER = "or give another --out to start afresh."


def find_earlier_run(out: Path, resume: bool, flags: Mapping[str, object]) -> "SavedModel | None":
    """Refuses all that can be refused before the data is read. `flags` decide the result."""
    # A damaged checkpoint counts too: it must stop the run, and not be saved over.
    if not os.path.lexists(out / _CHECKPOINT_FILE):
        if os.path.lexists(out / _EXPORT_FILE):
            raise ConfigError(
                f"--out {out} holds an export, which has no optimizer state to train on from, and "
                "which a checkpoint there would hide. Give another folder."
            )
        _require_writable(out)
        return None
    if not resume:
        raise ConfigError(
            f"--out {out} already holds a checkpoint. Pass --resume to carry it on, delete it, "
            + _OR_START_OVER
        )
    _require_writable(out)
    from shardwright._cli.saved_model import read_saved_model  # It loads PyTorch.

    saved = read_saved_model(out)
    for flag, now in flags.items():
        before = saved.origin.flags.get(flag)
        # More epochs only add steps at the end.
        is_longer = flag == "--epochs" and isinstance(before, int) and before < int(str(now))
        if before != now and not is_longer:
            raise ConfigError(
                f"the run in {out} had {_shown(flag, before)}, and this one has "
                f"{_shown(flag, now)}. Resume with the same flags, {_OR_START_OVER}"
            )
    return saved


def require_same_data(saved: "SavedModel", digest: str, out: Path) -> None:
    if saved.origin.digest != digest:
        raise ConfigError(
            f"the data has changed since the run in {out} began. Resume with the same files, in "
            f"the same order, {_OR_START_OVER}"
        )


def require_same_reading(saved: "SavedModel", job: Job, out: Path) -> None:
    if saved.schema != job.dataset.schema or saved.origin.rows != len(job.dataset.examples):
        raise ConfigError(
            f"this release reads the data differently from the one that saved {out}. Resume with "
            f"that release, {_OR_START_OVER}"
        )


def _require_writable(out: Path) -> None:
    """Finds out now, rather than at the first save. Makes nothing, as the run may not start."""
    try:
        nearest = next(folder for folder in (out, *out.absolute().parents) if folder.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise ConfigError(f"--out {out}: cannot write there: {error.strerror}.") from error


def _shown(flag: str, value: object) -> str:
    if value is None or value == []:
        return f"no {flag}"
    return " ".join(f"{flag} {each!r}" for each in (value if isinstance(value, list) else [value]))
