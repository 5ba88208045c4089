"""Settings and errors that all Kafka clients share. Secrets come from the environment."""

import logging
import os
import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from kafka import errors as kafka

from cl_runtime.data.sources.kafka.client_internals import construct_client
from cl_runtime.data.sources.kafka.oauth import ClientCredentialsProvider, MskIamProvider
from cl_runtime.errors import ConfigError, DataError, UnavailableError

TIMEOUT = 10.0
"""Seconds without a response, after which a broker counts as unavailable."""
_URL = re.compile(r"kafka://([^/@\s]+)/([A-Za-z0-9._-]{1,249})/?")
_PROTOCOLS = ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL")
_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "AWS_MSK_IAM")
_AUTHENTICATION_FAILURE = re.compile(
    r"Sasl\w+Error|CERTIFICATE_VERIFY|ALERT_\w*(CERTIFICATE|UNKNOWN_CA)"
)


def get_topic_name(url: str) -> str:
    return _parse_url(url)[2]


def build_settings(url: str) -> dict[str, Any]:
    """Keyword arguments for any kafka-python producer, consumer or admin client."""
    servers = _parse_url(url)[1].split(",")
    default_mechanism = "OAUTHBEARER" if _get_variable("OAUTH_TOKEN_URL") else "PLAIN"
    mechanism = _get_choice("SASL_MECHANISM", _MECHANISMS, default_mechanism)
    default_protocol = "PLAINTEXT"
    if _get_variable("USERNAME") or mechanism in ("OAUTHBEARER", "AWS_MSK_IAM"):
        default_protocol = "SASL_SSL"
    elif _get_variable("CA_FILE") or _get_variable("CERT_FILE"):
        default_protocol = "SSL"
    protocol = _get_choice("SECURITY_PROTOCOL", _PROTOCOLS, default_protocol)
    settings: dict[str, Any] = {
        "bootstrap_servers": servers,
        "client_id": "cl-runtime",
        "security_protocol": protocol,
        "bootstrap_timeout_ms": int(TIMEOUT * 1000),
        "request_timeout_ms": int(TIMEOUT * 1000),
        "reconnect_backoff_max_ms": 1000,
    }
    if protocol.startswith("SASL"):
        settings |= _build_sasl_settings(mechanism, servers[0])
    if protocol.endswith("SSL"):
        settings["ssl_context"] = _create_tls_context()
    return settings


def create_client(client_class: type, url: str, **overrides: Any) -> Any:
    """Connect a kafka-python client, or raise a `ClError`."""
    settings = build_settings(url) | overrides
    if provider := settings.get("sasl_oauth_token_provider"):
        provider.token()  # The client's I/O thread would report a failure only as a timeout.
    _BootstrapErrorHandler.last_message = ""
    with translate_errors(url):
        return construct_client(client_class, settings)


@contextmanager
def translate_errors(url: str) -> Iterator[None]:
    """Raise kafka-python's errors as `ClError`s."""
    try:
        yield
    except (kafka.KafkaError, OSError) as error:
        detail, _BootstrapErrorHandler.last_message = _BootstrapErrorHandler.last_message, ""
        message = f"{url}: {error} ({detail})" if detail else f"{url}: {error}"
        if isinstance(error, kafka.AuthorizationError):
            raise ConfigError(f"{message}. Check the Kafka user's ACLs") from None
        if _AUTHENTICATION_FAILURE.search(message):
            raise ConfigError(f"{message}. Check the CL_KAFKA_* variables") from None
        if isinstance(error, kafka.CorruptRecordError | kafka.UnsupportedCodecError):
            raise DataError(message) from None
        raise UnavailableError(message) from None


class _BootstrapErrorHandler(logging.Handler):
    """Keeps the cause of a failed bootstrap, which kafka-python logs but does not raise."""

    last_message = ""

    def emit(self, record: logging.LogRecord) -> None:
        # The last attempt often just hits the deadline, and must not hide a rejection.
        is_rejected = _AUTHENTICATION_FAILURE.search(self.last_message)
        if not is_rejected and str(record.msg).startswith("Bootstrap connection"):
            _BootstrapErrorHandler.last_message = record.getMessage().partition(" (backoff")[0]


_library_logger = logging.getLogger("kafka")
_library_logger.addHandler(_BootstrapErrorHandler())
if _library_logger.level == logging.NOTSET:
    _library_logger.setLevel(logging.WARNING)
    _library_logger.propagate = False
# At DEBUG, these log the client's settings and the SASL exchange, secrets included.
for _name in ("kafka.admin.client", "kafka.net.connection", "kafka.protocol.parser"):
    logging.getLogger(_name).addFilter(lambda record: record.levelno > logging.DEBUG)


def _build_sasl_settings(mechanism: str, bootstrap_server: str) -> dict[str, Any]:
    if mechanism == "AWS_MSK_IAM":
        provider: Any = MskIamProvider(bootstrap_server)
    elif mechanism == "OAUTHBEARER":
        names = ("OAUTH_TOKEN_URL", "OAUTH_CLIENT_ID", "OAUTH_CLIENT_SECRET")
        provider = _get_oauth_provider(
            *_require_variables(mechanism, *names),
            _get_variable("OAUTH_SCOPE"),
            _get_variable("OAUTH_EXTENSIONS"),
        )
    else:
        username, password = _require_variables(mechanism, "USERNAME", "PASSWORD")
        return {
            "sasl_mechanism": mechanism,
            "sasl_plain_username": username,
            "sasl_plain_password": password,
        }
    return {"sasl_mechanism": "OAUTHBEARER", "sasl_oauth_token_provider": provider}


@lru_cache(maxsize=1)
def _get_oauth_provider(
    token_url: str, client_id: str, client_secret: str, scope: str | None, extensions: str | None
) -> ClientCredentialsProvider:
    """Cached, so that all clients of a process share one token."""
    pairs = [pair.strip().partition("=") for pair in extensions.split(",")] if extensions else []
    if not all(key.isalpha() and value for key, _, value in pairs):
        raise ConfigError("CL_KAFKA_OAUTH_EXTENSIONS must have the form key=value,key=value")
    parsed_extensions = {key: value for key, _, value in pairs}
    return ClientCredentialsProvider(token_url, client_id, client_secret, scope, parsed_extensions)


def _parse_url(url: str) -> re.Match[str]:
    match = _URL.fullmatch(url)
    if not match or not all(re.fullmatch(r"(\[.+\]|[^:]+)(:\d+)?", s) for s in match[1].split(",")):
        raise ConfigError("a Kafka location has the form kafka://HOST:PORT/TOPIC")
    return match


def _get_variable(name: str) -> str | None:
    return os.environ.get(f"CL_KAFKA_{name}") or None


def _require_variables(mechanism: str, *names: str) -> list[str]:
    if missing := [f"CL_KAFKA_{name}" for name in names if not _get_variable(name)]:
        raise ConfigError(f"the SASL mechanism {mechanism} requires {' and '.join(missing)}")
    return [_get_variable(name) or "" for name in names]


def _get_choice(name: str, choices: tuple[str, ...], default: str) -> str:
    if (value := (_get_variable(name) or default).upper()) not in choices:
        raise ConfigError(f"CL_KAFKA_{name} must be one of {', '.join(choices)}")
    return value


def _create_tls_context() -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=_get_variable("CA_FILE"))
        if certificate_path := _get_variable("CERT_FILE"):
            password = _get_variable("KEY_PASSWORD") or ""
            context.load_cert_chain(certificate_path, _get_variable("KEY_FILE"), password)
    except OSError as error:
        raise ConfigError(f"CL_KAFKA_CA_FILE, _CERT_FILE or _KEY_FILE: {error}") from None
    return context
