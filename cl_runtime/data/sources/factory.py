"""Create the source for a location's URL scheme."""

from cl_runtime.config.model import ModelConfig
from cl_runtime.data.sources.base import Source
from cl_runtime.data.sources.files.source import FileSource
from cl_runtime.errors import ConfigError


def open_source(location: str, config: ModelConfig, *, growing: bool) -> Source:
    """Opens no connection yet. A `growing` source is a stream, which may be empty at first."""
    scheme, is_url, _ = location.partition("://")
    if is_url and (plugin := config.data.sources.get(scheme)):
        source: Source = plugin.build(location, config, growing=growing)
        return source
    if is_url and scheme == "kafka":
        from cl_runtime.data.sources.kafka.source import KafkaSource

        return KafkaSource(location, config)
    if is_url and scheme != "s3":
        raise ConfigError(
            f"{scheme}:// cannot be read: give a path, s3:// or kafka://, or add to data.sources"
        )
    return FileSource(location, config, growing=growing)
