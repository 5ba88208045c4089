"""Errors that users can act on. The CLI prints the message without a traceback."""


class ClError(Exception):
    """The base class of errors whose message states how to fix them."""

    exit_code = 1


class ConfigError(ClError):
    """A config file, argument or environment variable is invalid."""

    exit_code = 2


class DataError(ClError):
    """A source cannot be parsed, or no longer contains records that were read from it."""

    exit_code = 3


class UnavailableError(ClError):
    """A broker, store or server is unreachable. A retry may succeed."""

    exit_code = 4


class CorruptError(ClError):
    """A blob in the store is missing or fails its checksum."""

    exit_code = 5


class SupersededError(ClError):
    """A controller with a later epoch has claimed the model."""

    exit_code = 6
