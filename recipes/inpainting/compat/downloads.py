"""Published weights that a user can ask for by name."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from toolkit import UserError


@dataclass(frozen=True)
class HubFile:
    repository: str
    name: str
    revision: str
    sha256: str


PUBLISHED = {
    # This is the copy that LaMa's README links to.
    "big-lama": HubFile(
        "smartywu/big-lama",
        "big-lama.zip",
        revision="05cb2be7f8dbe6ca7c6e78f4fc827a4b2baaa4a9",
        sha256="f1b358ca24093b93a106183b98a3dea6e8ed09f3b43ea7251eb2c81e7b4575f6",
    )
}


def fetch_if_published(model: str | Path) -> str | Path:
    """Download `model` if it is a name in `PUBLISHED` and no local path. Return its path."""
    file = PUBLISHED.get(str(model))
    if file is None or Path(model).exists():
        return model
    from huggingface_hub import hf_hub_download

    advice = (
        f"Get https://huggingface.co/{file.repository}/resolve/{file.revision}/{file.name} "
        f"and give that file's path in place of {model}"
    )
    for is_retry in (False, True):  # The cached copy may be damaged.
        try:
            path = hf_hub_download(
                file.repository, file.name, revision=file.revision, force_download=is_retry
            )
        except Exception as error:  # The client's errors share no base class.
            cause = getattr(error, "strerror", None) or type(error.__cause__ or error).__name__
            raise UserError(f"{model} could not be downloaded ({cause}). {advice}") from None
        with Path(path).open("rb") as stream:
            if hashlib.file_digest(stream, "sha256").hexdigest() == file.sha256:
                return Path(path)
    raise UserError(f"the download of {model} has the wrong SHA-256 checksum. {advice}")
