"""Token providers for SASL/OAUTHBEARER. No message here contains a secret, a token or a URL."""

import re
import threading
import time
from collections.abc import Mapping
from contextlib import suppress

import requests
from kafka.net.sasl.oauth import AbstractTokenProvider
from requests.auth import HTTPBasicAuth

from cl_runtime.errors import ClError, ConfigError, UnavailableError
from cl_runtime.extras import make_missing_extra_error

_REQUEST_TIMEOUT = 5.0
_REFRESH_FRACTION = 0.8
"""Of a token's lifetime. Below the 0.85 to 0.95 at which a connection re-authenticates."""
_DEFAULT_LIFETIME = 60.0
"""Seconds, for a response without the optional `expires_in`."""
_ENDPOINT = "the token endpoint CL_KAFKA_OAUTH_TOKEN_URL"
_MSK_HOST = re.compile(r"\.kafka(?:-serverless)?\.([a-z0-9-]+)\.amazonaws\.com")


class ClientCredentialsProvider(AbstractTokenProvider):
    """The OAuth 2.0 client credentials grant (RFC 6749, 4.4), with a thread-safe token cache."""

    def __init__(
        self,
        token_url: str,
        client_id: str,
        client_secret: str,
        scope: str | None,
        extensions: Mapping[str, str],
    ) -> None:
        self._token_url = token_url
        self._credentials = HTTPBasicAuth(client_id.encode(), client_secret.encode())
        self._scope, self._extensions = scope, dict(extensions)
        self._token, self._refresh_time, self._expiry_time = "", 0.0, 0.0
        self._lock = threading.Lock()

    def token(self) -> str:
        with self._lock:
            if (now := time.time()) >= self._refresh_time:
                try:
                    self._token, lifetime = self._request_token()
                    self._refresh_time = now + _REFRESH_FRACTION * lifetime
                    self._expiry_time = now + lifetime
                except ClError:
                    if time.time() >= self._expiry_time:
                        raise
            return self._token

    def extensions(self) -> dict[str, str]:
        return self._extensions

    def _request_token(self) -> tuple[str, float]:
        """The access token and its lifetime in seconds."""
        try:
            response = requests.post(
                self._token_url,
                data={"grant_type": "client_credentials", "scope": self._scope},
                auth=self._credentials,
                timeout=_REQUEST_TIMEOUT,
                allow_redirects=False,
            )
        except requests.exceptions.SSLError as error:
            if "CERTIFICATE_VERIFY" not in str(error):
                raise UnavailableError(f"the TLS handshake with {_ENDPOINT} failed") from None
            hint = "set REQUESTS_CA_BUNDLE to its CA's certificate"
            raise ConfigError(f"the certificate of {_ENDPOINT} is not trusted: {hint}") from None
        except ValueError:
            raise ConfigError("CL_KAFKA_OAUTH_TOKEN_URL must be an http(s):// URL") from None
        except requests.RequestException as error:
            raise UnavailableError(
                f"the request to {_ENDPOINT} failed: {type(error).__name__}"
            ) from None
        status = response.status_code
        if status >= 500 or status in (408, 429):
            raise UnavailableError(f"{_ENDPOINT} returned HTTP {status}")
        with suppress(ValueError, LookupError, TypeError):
            body = response.json()
            if status == 200 and isinstance(token := body["access_token"], str):
                return token, float(body.get("expires_in") or _DEFAULT_LIFETIME)
        # Only the standard error codes are quoted: free text could echo the request.
        code = re.search(r"\b(invalid|unauthorized|unsupported)_[a-z_]+\b", response.text)
        raise ConfigError(
            f"{_ENDPOINT} returned HTTP {status} ({code[0] if code else 'no access_token'}). "
            "Check the CL_KAFKA_OAUTH_* variables"
        )


class MskIamProvider(AbstractTokenProvider):
    """Signs a token for Amazon MSK with the default AWS credentials, once for each connection."""

    def __init__(self, bootstrap_server: str) -> None:
        import boto3

        try:
            from aws_msk_iam_sasl_signer import MSKAuthTokenProvider
        except ImportError:
            raise make_missing_extra_error("CL_KAFKA_SASL_MECHANISM=AWS_MSK_IAM", "msk") from None
        self._generate_token = MSKAuthTokenProvider.generate_auth_token
        host_match = _MSK_HOST.search(bootstrap_server)
        self._region = host_match[1] if host_match else boto3.Session().region_name
        if not self._region:
            raise ConfigError(
                f"{bootstrap_server} names no AWS region for AWS_MSK_IAM: set AWS_DEFAULT_REGION"
            )

    def token(self) -> str:
        from botocore.exceptions import BotoCoreError, ClientError

        # Retriable: the instance metadata service and STS can both fail temporarily.
        try:
            return str(self._generate_token(self._region)[0])
        except AttributeError:  # The signer dereferences the None that botocore returns.
            raise UnavailableError("AWS_MSK_IAM found no AWS credentials") from None
        except (BotoCoreError, ClientError, ValueError) as error:
            raise UnavailableError(f"AWS_MSK_IAM cannot load AWS credentials: {error}") from None
