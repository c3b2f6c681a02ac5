"""The settings that a run or a checkpoint was trained with, from the copy that can be trusted."""

import copy
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Generic

from toolkit import files
from toolkit.checkpoint import discovery, migrations, run_folder, storage
from toolkit.config import loading, settings
from toolkit.config.loading import CONFIG_FILE
from toolkit.config.run_config import Config
from toolkit.errors import UserError, require


@dataclass(frozen=True)
class SavedSettings(Generic[Config]):
    """The settings and records of the run or checkpoint in `folder`."""

    folder: Path
    config: Config
    record: dict[str, Any]
    """The run's `run.json`, or the checkpoint's manifest."""
    manifest: dict[str, Any]
    """The newest checkpoint's manifest. It is empty if there is none."""
    warnings: list[str]
    """One for each saved value that was passed over."""

    @property
    def has_other_fingerprints(self) -> bool:
        """Whether unchanged data may no longer have its recorded fingerprint."""
        return migrations.has_other_fingerprints(self.record)

    def has_fingerprint(self, key: str, fingerprint: str) -> bool:
        """Compare with both records, as either may be damaged and neither can match by chance."""
        records = (self.record, self.manifest or self.record)
        return any(one.get("data", {}).get(key, fingerprint) == fingerprint for one in records)


def read_saved_settings(kind: type[Config], folder: Path) -> SavedSettings[Config]:
    """Read the settings of the run or checkpoint in `folder`, as the config class `kind`.

    The newest checkpoint's verified `config.yml` decides. The run's own copy, which people edit,
    counts only for the keys that may change on resume.
    """
    manifest = storage.manifest_of(folder) and storage.verify(folder, only=[CONFIG_FILE])
    record = manifest or run_folder.record_of(folder)
    recipe = record.get("recipe") or kind.recipe
    require(recipe == kind.recipe, f"{folder} belongs to the {recipe} recipe, not {kind.recipe}")
    newest = discovery.newest_manifest(discovery.checkpoints_in_run(folder), only=[CONFIG_FILE])
    trusted, manifest = newest or (folder, manifest or {})
    versions = tuple(_version(place / CONFIG_FILE) for place in (folder, trusted))
    config, warnings = copy.deepcopy(_read(kind, folder, trusted, versions))  # type: ignore[arg-type]
    return SavedSettings(folder, config, record, manifest, warnings)


def _version(path: Path) -> object:
    stat = path.stat() if path.exists() else None
    return stat and (path.absolute(), stat.st_ino, stat.st_size, stat.st_mtime_ns)


# The command line, the recipe and `Run` all ask. The files are read again only if they change.
@lru_cache(maxsize=8)
def _read(kind: Any, folder: Path, trusted: Path, versions: object) -> tuple[Any, list[str]]:
    stored, removed = settings.read_yaml(trusted / CONFIG_FILE), list[str]()
    config = loading.from_stored(kind, stored, trusted / CONFIG_FILE, removed)
    warnings = [f"the saved setting {key} no longer exists, and is ignored" for key in removed]
    path = folder / CONFIG_FILE
    if trusted == folder:
        return config, warnings
    try:
        text = files.read_text(path, settings.MAX_YAML_BYTES)
        own = settings.parse_mapping(text, path)
        kept, wanted = (loading.migrated(kind, values).keys() for values in (own, stored))
        require(text.endswith("\n") and wanted - kept <= set(removed), f"{path} is cut short")
        changes = loading.differences(config, loading.from_stored(kind, own, path))
    except UserError as damage:
        return config, [*warnings, f"{damage}; using the copy in {trusted}"]
    allowed = {key: new for key, (_, new) in changes.items() if config.allows_change(key)}
    if edits := [
        f"{key}: {old} -> {new}" for key, (old, new) in changes.items() if key not in allowed
    ]:
        warnings.append(f"{path} was edited ({'; '.join(edits)}); using the values in {trusted}")
    return settings.override(config, allowed, []), warnings
