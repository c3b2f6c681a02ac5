"""Other projects' published models, which a user can ask for by name."""

import hashlib
import shutil
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from filelock import FileLock
from huggingface_hub import constants as hub
from tqdm import tqdm

from toolkit import files
from toolkit.config.run_config import RunConfig
from toolkit.errors import UserError, file_problems_as_user_errors, require

_TIMEOUT_SECONDS = 20


@dataclass(frozen=True)
class PublishedFile:
    """A file at an address that names its commit."""

    url: str
    checksum: str
    """`sha256:` and the file's SHA-256, or `git:` and its git blob id."""

    def matches(self, path: Path) -> bool:
        kind, expected = self.checksum.split(":")
        header = f"blob {path.stat().st_size}\0".encode()
        digest = hashlib.sha1(header) if kind == "git" else hashlib.sha256()
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, lambda: digest).hexdigest() == expected


_GITHUB = "https://raw.githubusercontent.com"
_SIAMABC = f"{_GITHUB}/wvuvl/SiamABC/bf45f81710ba41e1c6a7074c74705b0a86cc0a7d/assets"
PUBLISHED = {
    # This is the copy that LaMa's README links to.
    "big-lama": PublishedFile(
        f"{hub.ENDPOINT}/smartywu/big-lama/resolve/"
        "05cb2be7f8dbe6ca7c6e78f4fc827a4b2baaa4a9/big-lama.zip",
        "sha256:f1b358ca24093b93a106183b98a3dea6e8ed09f3b43ea7251eb2c81e7b4575f6",
    ),
    "fear-xs": PublishedFile(
        f"{_GITHUB}/PinataFarms/FEARTracker/0a3bd039918909c79c1b7e55a4bfb7807520abde/"
        "evaluate/MeasurePerformance/MeasurePerformance/models/FEAR-XS-NoEmbs.mlmodel",
        "sha256:480128553f76185cdb93fb53257e70b430cae08279c2f76cd3b599a02e2e4762",
    ),
    "siamabc-tiny": PublishedFile(
        f"{_SIAMABC}/S_Tiny/model_S_Tiny_v1.pt", "git:ffaee1d743e0c4ba0062bfdc5dfc321cbd0e8b7c"
    ),
    "siamabc-small": PublishedFile(
        f"{_SIAMABC}/S_Small/model_S_Small_v1.pt", "git:64d78713e06c14255cbac963b031f10ca0d2f92b"
    ),
}


@file_problems_as_user_errors()
def fetch(name: str) -> Path:
    """Return the cached file of a model in `PUBLISHED`. A missing or damaged one is downloaded."""
    file = PUBLISHED[name]
    path = files.user_path(RunConfig.cache_dir) / "models" / Path(file.url).name
    if path.is_file() and file.matches(path):
        return path
    advice = f"Get {file.url} and give that file's path in place of {name}"
    require(not hub.HF_HUB_OFFLINE, f"{name} could not be downloaded (HF_HUB_OFFLINE). {advice}")
    path.parent.mkdir(parents=True, exist_ok=True)
    # The processes of one launch all ask at once, and only the first should download.
    with FileLock(f"{path}.lock"):
        if not (path.is_file() and file.matches(path)):
            with files.atomic(path) as partial:
                try:
                    _download(file.url, partial, name)
                except (OSError, HTTPException) as error:
                    cause = getattr(error, "reason", error)
                    raise UserError(f"{name} could not be downloaded ({cause}). {advice}") from None
                problem = f"the download of {name} has the wrong checksum"
                require(file.matches(partial), f"{problem}. {advice}")
    return path


def _download(url: str, path: Path, name: str) -> None:
    with urlopen(url, timeout=_TIMEOUT_SECONDS) as response, path.open("wb") as stream:
        bar = tqdm.wrapattr(stream, "write", response.length, desc=name, disable=None)
        with bar as counted:
            shutil.copyfileobj(response, counted)
