"""`--mirror`: a copy of a run in any fsspec location, kept up in the background.

The copy has the run folder's layout. A checkpoint's manifest is sent last, so a cut upload is
never taken for whole.
"""

import json
import re
import shutil
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

import filelock
import fsspec

from toolkit import files
from toolkit.checkpoint import discovery, run_folder
from toolkit.checkpoint.storage import MANIFEST, PARTIAL_PREFIX, DamagedCheckpoint, verify
from toolkit.config.run_config import RunConfig
from toolkit.console import logger
from toolkit.errors import UserError, require

_SECONDS_BETWEEN_TRIES, _LAST_TRIES = 5, 3
_CHECKPOINT = r"(stages/[^/]+/)?checkpoints/step-\d+/"
_CREDENTIALS = r"(?<=://)[^/\s]*@|(?<=\S)\?\S+=\S*"


def without_credentials(text: str) -> str:
    """Remove the user, the password and the query from any URL in `text`."""
    return re.sub(_CREDENTIALS, "", text) if "://" in text else text


def _is_record(name: str) -> bool:
    """Tell whether a file of a run, by its relative name, is copied as it changes."""
    is_hidden = any(part.startswith(".") for part in name.split("/"))
    return not is_hidden and not re.search(r"(^|/)checkpoints/.+/", name)


class Mirror:
    """The copy at `config.mirror` of the run in `config.folder`, with its stages."""

    def __init__(self, config: RunConfig) -> None:
        self._folder = run_folder.whole_run(config.folder)
        self._recipe = config.recipe if self._folder == config.folder else ""
        self._name = without_credentials(str(config.mirror))
        try:
            self._store, root = fsspec.url_to_fs(config.mirror, use_listings_cache=False)
        except Exception as error:  # Each store has errors of its own.
            raise UserError(self._problem("use", error)) from None
        self._root = root.rstrip("/")
        is_local = "file" in self._store.protocol
        is_inside = is_local and Path(root).resolve().is_relative_to(self._folder.resolve())
        require(not is_inside, f"the mirror {self._name} must lie outside the run folder")
        self._sent: dict[str, tuple[int, int]] = {}
        self._wanted, self._closing = threading.Event(), threading.Event()
        self._sender = threading.Thread(target=self._keep_sending, name="mirror", daemon=True)

    def _problem(self, action: str, error: Exception) -> str:
        cause = without_credentials(f"{type(error).__name__}: {error}")
        return f"cannot {action} the mirror {self._name} ({cause})"

    def _listing(self) -> set[str]:
        """List the mirror's files by relative name, and refuse one that is not this run's."""
        found = self._store.find(self._root)
        names = {name.removeprefix(f"{self._root}/") for name in found}
        names = {
            name for name in names if PARTIAL_PREFIX not in name and ".." not in name.split("/")
        }
        if names:
            refusal = f"{self._name} is not a mirror of {self._folder}; choose another --mirror"
            require(run_folder.RECORD in names, refusal)
            theirs = json.loads(self._read(run_folder.RECORD))
            is_empty = not run_folder.has_progress(self._folder) or self._is_lost
            require(theirs.get("id") == self._id or is_empty, refusal)
            require(self._recipe in ("", theirs.get("recipe")), refusal)
        return names

    @property
    def _id(self) -> str | None:
        return run_folder.record_of(self._folder).get("id")

    @property
    def _is_lost(self) -> bool:
        return not (self._folder / run_folder.RECORD).is_file()

    def _read(self, name: str) -> bytes:
        return self._store.cat_file(f"{self._root}/{name}")

    def _local_checkpoints(self) -> list[Path]:
        runs = (*sorted(self._folder.glob("stages/*")), self._folder)
        return [folder for run in runs for folder in discovery.checkpoints_in_run(run)]

    def restore(self) -> None:
        """Fetch the run, if the mirror has come further than the folder has."""
        self._folder.mkdir(parents=True, exist_ok=True)
        # Every process of a launch asks, before they are connected.
        with filelock.FileLock(self._folder / ".mirror"):
            try:
                self._fetch(self._listing())
            except UserError:
                raise
            except Exception as error:
                # Without it, a new machine cannot know whether there is a run to go on with.
                require(run_folder.has_progress(self._folder), self._problem("read", error))
                logger.warning(self._problem("read", error))

    def _fetch(self, names: set[str]) -> None:
        whole = [
            name.removesuffix(MANIFEST)
            for name in names
            if re.fullmatch(_CHECKPOINT + MANIFEST, name)
        ]
        newer = [name for name in sorted(whole) if self._is_newer(self._folder / name)]
        is_other = names and json.loads(self._read(run_folder.RECORD)).get("id") != self._id
        if not (newer or is_other) or run_folder.is_in_use(self._folder):
            return
        logger.info(f"restoring {self._folder} from {self._name}")
        for run in (self._folder, *self._folder.glob("stages/*")) if self._is_lost else ():
            # What outlived a deleted folder lacks its logs.
            steps = (self._folder / name for name in whole)
            own = [discovery.step_of(one) for one in steps if one.parent.parent == run]
            discovery.rewind(run, max(own, default=-1))
        # The records come first, so that they are never older than a checkpoint.
        for name in sorted(filter(_is_record, names), key=lambda name: name != run_folder.RECORD):
            with files.atomic(self._folder / name) as partial:
                self._store.get_file(f"{self._root}/{name}", str(partial))
        for checkpoint in newer:
            folder = self._folder / checkpoint
            partial = folder.with_name(PARTIAL_PREFIX + folder.name)
            for name in (name for name in names if name.startswith(checkpoint)):
                with files.atomic(partial / name.removeprefix(checkpoint)) as part:
                    self._store.get_file(f"{self._root}/{name}", str(part))
            try:
                verify(partial)
                partial.rename(folder)
            except DamagedCheckpoint:
                logger.warning(f"{checkpoint} is damaged in {self._name}; skipping it")
                shutil.rmtree(partial)

    def _is_newer(self, checkpoint: Path) -> bool:
        saved = discovery.checkpoints_in_run(checkpoint.parent.parent)
        is_set_aside = (checkpoint.parent / "set-aside" / checkpoint.name).exists()
        is_later = not saved or discovery.step_of(saved[-1]) < discovery.step_of(checkpoint)
        return is_later and not is_set_aside

    def send_soon(self) -> None:
        """Have the background thread bring the mirror up to date."""
        if not self._sender.ident:
            self._sender.start()
        self._wanted.set()

    def close(self) -> None:
        """Send what is left, and wait for that."""
        self._closing.set()
        self.send_soon()
        self._sender.join()

    def _keep_sending(self) -> None:
        tries, reported = _LAST_TRIES, ""
        while tries and self._wanted.wait():
            self._wanted.clear()
            is_last = self._closing.is_set()
            try:
                self._send()
                tries, reported = 0 if is_last else tries, ""
            except Exception as error:
                tries -= is_last
                problem = self._problem("write", error)
                if problem != reported or not tries:
                    then = "trying again" if tries else "run the same command to complete it"
                    logger.warning(f"{problem}; {then}")
                reported = problem
                self._closing.wait(_SECONDS_BETWEEN_TRIES)
                self._wanted.set()

    def _send(self) -> None:
        if self._is_lost:
            return
        names, checkpoints = self._listing(), self._local_checkpoints()
        records = filter(_is_record, files.list_files(self._folder, [""]))
        for name in sorted(records, key=lambda name: name != run_folder.RECORD):
            with suppress(FileNotFoundError):
                self._send_record(name, names)
        for folder in reversed(checkpoints):
            self._send_checkpoint(folder, names)
        # Only now that the newer ones are whole may the pruned ones go, their manifests first.
        kept = tuple(f"{folder.relative_to(self._folder)}/" for folder in checkpoints)
        stale = (name for name in names if not (_is_record(name) or name.startswith(kept)))
        pruned = {found[0] for name in stale if (found := re.match(_CHECKPOINT, name))}
        for prefix in pruned if all(map(Path.exists, checkpoints)) and not self._is_lost else ():
            if prefix + MANIFEST in names:
                self._store.rm_file(f"{self._root}/{prefix}{MANIFEST}")
            self._store.rm(f"{self._root}/{prefix}", recursive=True)

    def _send_record(self, name: str, names: set[str]) -> None:
        stat = (self._folder / name).stat()
        if name in names and self._sent.get(name) == (stat.st_size, stat.st_mtime_ns):
            return
        with (self._folder / name).open("rb") as file:
            self._write(name, file)
        self._sent[name] = stat.st_size, stat.st_mtime_ns

    def _send_checkpoint(self, folder: Path, names: set[str]) -> None:
        prefix = f"{folder.relative_to(self._folder)}/"
        with ExitStack() as opened:
            try:  # An open file outlives its pruning.
                content = (folder / MANIFEST).read_bytes()
                if prefix + MANIFEST in names and self._read(prefix + MANIFEST) == content:
                    return
                listed = [*verify(folder, only=())["files"], MANIFEST]
                parts = {name: opened.enter_context((folder / name).open("rb")) for name in listed}
            except (FileNotFoundError, DamagedCheckpoint):
                return
            if prefix + MANIFEST in names:
                self._store.rm_file(f"{self._root}/{prefix}{MANIFEST}")
            for name, file in parts.items():
                self._write(prefix + name, file)

    def _write(self, name: str, file: BinaryIO) -> None:
        place = f"{self._root}/{name}"
        parent, _, base = place.rpartition("/")
        self._store.makedirs(parent, exist_ok=True)
        # A record replaces its earlier copy, which a cut upload must not spoil.
        partial = f"{parent}/{PARTIAL_PREFIX}{base}" if _is_record(name) else place
        with self._store.open(partial, "wb") as remote:
            shutil.copyfileobj(file, remote)
        if partial != place:
            self._store.mv(partial, place)
