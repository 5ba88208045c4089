"""Load the config files of a command, and reload those in watched directories."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from cl_runtime.config.fleet import FLEET_FILE, FleetConfig
from cl_runtime.config.load import ConfigLike, load_config, load_section
from cl_runtime.config.model import ModelConfig
from cl_runtime.errors import ConfigError

logger = logging.getLogger(__name__)


class ConfigWatcher:
    """The current configs of some files and directories.

    An invalid file that was named explicitly raises. One in a directory is logged, and its last
    valid config stays in use.
    """

    def __init__(self, sources: Sequence[ConfigLike]) -> None:
        paths = [Path(source) for source in sources if isinstance(source, str | Path)]
        self.directories = [path for path in paths if path.is_dir()]
        self.explicit_configs = [
            load_config(s) for s in sources if not (isinstance(s, str | Path) and Path(s).is_dir())
        ]
        directories = {(path if path.is_dir() else path.parent).resolve() for path in paths}
        fleet_paths = sorted(directory / FLEET_FILE for directory in directories)
        existing = [path for path in fleet_paths if path.exists()]
        if len(existing) > 1:
            raise ConfigError(f"{existing[0]} and {existing[1]} cannot apply to one command")
        self._fleet_paths = (existing or fleet_paths)[:1]
        self.fleet = load_section(FleetConfig, existing[0]) if existing else FleetConfig()
        self.errors: dict[Path, ConfigError] = {}
        self._loaded: dict[Path, ModelConfig] = {}
        self._loaded_stats: dict[Path, tuple[int, int]] = {}
        self._latest_stats = self._stat_files()
        self.refresh()
        if not self.configs:
            locations = ", ".join(map(str, self.directories)) or "the command"
            raise next(iter(self.errors.values()), ConfigError(f"{locations} holds no .yaml file"))

    @property
    def configs(self) -> list[ModelConfig]:
        """One config per model name. Among duplicates, the first loaded takes precedence."""
        by_name: dict[str, ModelConfig] = {}
        for config in (*self.explicit_configs, *self._loaded.values()):
            by_name.setdefault(config.name, config)
        return list(by_name.values())

    def refresh(self) -> None:
        """Apply the changes that two consecutive calls see, so no partly written file is read."""
        previous_stats, self._latest_stats = self._latest_stats, self._stat_files()
        for path in sorted(self._latest_stats.keys() | self._loaded_stats.keys()):
            file_stat = self._latest_stats.get(path)
            if file_stat == previous_stats.get(path) and file_stat != self._loaded_stats.get(path):
                self.errors.pop(path, None)
                if file_stat:
                    self._loaded_stats[path] = file_stat
                    self._load_file(path)
                else:
                    del self._loaded_stats[path]
                    self._loaded.pop(path, None)
                    self.fleet = FleetConfig() if path in self._fleet_paths else self.fleet

    def _load_file(self, path: Path) -> None:
        try:
            if path in self._fleet_paths:
                self.fleet = load_section(FleetConfig, path)
                return
            config = load_config(path)
            is_used = any(other.name == config.name for other in self.configs)
            if is_used and (path not in self._loaded or self._loaded[path].name != config.name):
                # Ordered last, so it applies once the other is removed, as in a rename.
                self._loaded.pop(path, None)
                self._loaded[path] = config
                raise ConfigError(f"{path}: two configs name the model {config.name}")
            self._loaded[path] = config
        except ConfigError as error:
            self.errors[path] = error
            logger.warning("%s", error)

    def _stat_files(self) -> dict[Path, tuple[int, int]]:
        file_stats = {}
        files = [
            path
            for directory in self.directories
            for path in directory.resolve().glob("[!._]*")
            if path.suffix in (".yaml", ".yml")
        ]
        for path in (*files, *self._fleet_paths):
            with suppress(OSError):
                stat = os.stat(path)
                file_stats[path] = stat.st_mtime_ns, stat.st_size
        return file_stats
