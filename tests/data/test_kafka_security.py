"""TLS, SASL and ACLs, on the broker's own listeners."""

import base64
import json
import logging
import os
import subprocess
import sys
import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import pytest
from kafka import KafkaProducer
from kafka.admin import (
    ACL,
    ACLOperation,
    ACLPermissionType,
    ResourcePattern,
    ResourceType,
    UserScramCredentialUpsertion,
)
from kafka.net.sasl.oauth import SaslMechanismOAuth

import cl_runtime as cl
from cl_runtime.data.sources.kafka import connection, oauth
from cl_runtime.data.sources.kafka.topic import KafkaTopic
from cl_runtime.errors import ConfigError, UnavailableError
from tests.support.kafka_topics import TopicHarness, encode_row, retry_while_unavailable
from tests.support.servers import KafkaServer
from tests.support.waiting import wait_until

SECRET, WRONG_SECRET = "correct-s3cret", "wrong-s3cret"
SCRAM_MECHANISMS = ("SCRAM-SHA-256", "SCRAM-SHA-512")
LOGIN_MODULES = {
    "plain": f'plain.PlainLoginModule required user_alice="{SECRET}";',
    "scram-sha-256": "scram.ScramLoginModule required;",
    "scram-sha-512": "scram.ScramLoginModule required;",
    # The broker's default validator checks the claims of unsigned JWTs.
    "oauthbearer": 'oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="b";',
}
UNUSED_URL = "kafka://127.0.0.1:1/t"


def encode_jwt(**claims):
    parts = (json.dumps(part).encode() for part in ({"alg": "none"}, claims))
    return "".join(base64.urlsafe_b64encode(part).decode().rstrip("=") + "." for part in parts)


class TokenHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        credentials = base64.b64decode(self.headers["Authorization"].split()[1]).decode()
        self.server.forms.append(form)
        status, body = 401, {"error": "invalid_client", "error_description": credentials}
        if credentials == f"alice:{SECRET}":
            token = encode_jwt(sub="alice", exp=time.time() + self.server.actual_lifetime)
            status, body = 200, {"access_token": token, "expires_in": self.server.stated_lifetime}
        self.send_response(self.server.error_status or status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    """Has a topic of 20 rows, on which `alice` has only Read and Write, and `bob` nothing."""
    directory = tmp_path_factory.mktemp("kafka-security")
    options = "-x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=alice"
    command = ["openssl", "req", *options.split(), "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(command, cwd=directory, check=True, capture_output=True)
    key_path, certificate_path = directory / "key.pem", directory / "cert.pem"
    (directory / "keystore.pem").write_text(key_path.read_text() + certificate_path.read_text())
    properties = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": directory / "keystore.pem",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": certificate_path,
        "ssl.principal.mapping.rules": "RULE:^CN=(.*)$/$1/",
        "listener.name.mtls.ssl.client.auth": "required",
        "listener.name.sasl.sasl.enabled.mechanisms": ",".join(LOGIN_MODULES).upper(),
        "listener.name.sasl.oauthbearer.connections.max.reauth.ms": 2000,
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS",
    }
    for mechanism, module in LOGIN_MODULES.items():
        key = f"listener.name.sasl.{mechanism}.sasl.jaas.config"
        properties[key] = f"org.apache.kafka.common.security.{module}"
    with (
        KafkaServer(directory, {"SASL": "SASL_SSL", "MTLS": "SSL"}, properties) as server,
        closing(TopicHarness(server.address, 1, {"retention.ms": str(10**13)})) as topic,
    ):
        for mechanism in SCRAM_MECHANISMS:
            users = [UserScramCredentialUpsertion(u, mechanism, SECRET) for u in ("alice", "bob")]
            topic.admin.alter_user_scram_credentials(users)
        resource = ResourcePattern(ResourceType.TOPIC, topic.name)
        topic.admin.create_acls(
            [
                ACL("User:alice", "*", operation, ACLPermissionType.ALLOW, resource)
                for operation in (ACLOperation.READ, ACLOperation.WRITE)
            ]
        )
        # The broker applies metadata in order, so it has the users and ACLs once it has this.
        TopicHarness(server.address).close()
        topic.send_values(range(20))
        urls = {name: f"kafka://{at}/{topic.name}" for name, at in server.addresses.items()}
        yield SimpleNamespace(urls=urls, key_path=key_path, certificate_path=certificate_path)


@pytest.fixture
def set_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("CL_KAFKA_")]:
        monkeypatch.delenv(name)

    def set_variables(**values):
        for name, value in values.items():
            monkeypatch.setenv(f"CL_KAFKA_{name}", str(value))

    return set_variables


@pytest.fixture
def sasl_url(broker, set_variables):
    set_variables(CA_FILE=broker.certificate_path, USERNAME="alice", PASSWORD=SECRET)
    return broker.urls["SASL"]


@pytest.fixture
def token_endpoint(set_variables):
    connection._get_oauth_provider.cache_clear()
    with ThreadingHTTPServer(("127.0.0.1", 0), TokenHandler) as server:
        server.forms, server.error_status = [], None
        server.actual_lifetime = server.stated_lifetime = 3600
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/token"
        set_variables(OAUTH_TOKEN_URL=url, OAUTH_CLIENT_ID="alice", OAUTH_CLIENT_SECRET=SECRET)
        yield server
        server.shutdown()


@pytest.fixture
def aws_environment(monkeypatch, set_variables, tmp_path):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in {
        "EC2_METADATA_DISABLED": "true",
        "CONFIG_FILE": str(tmp_path / "absent"),
        "SHARED_CREDENTIALS_FILE": str(tmp_path / "absent"),
        "ACCESS_KEY_ID": "testing",
        "SECRET_ACCESS_KEY": SECRET,
        "DEFAULT_REGION": "us-east-1",
    }.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    set_variables(SASL_MECHANISM="AWS_MSK_IAM")


@pytest.fixture
def debug_log(caplog):
    """Also captures kafka-python's logger, which does not propagate."""
    logging.getLogger("kafka").addHandler(caplog.handler)
    with caplog.at_level("DEBUG"), caplog.at_level("DEBUG", "kafka"):
        yield caplog
    logging.getLogger("kafka").removeHandler(caplog.handler)


def fetch_first_value(topic):
    return topic.fetch_records(topic.waiting({}))["value"][0]


def assert_can_write_and_read(url):
    with closing(connection.create_client(KafkaProducer, url)) as producer:
        producer.send(connection.get_topic_name(url), encode_row(20)).get(60)
    with closing(KafkaTopic(url)) as topic:
        assert fetch_first_value(topic) == encode_row(0)


def capture_rejection(url, monkeypatch):
    """The `ConfigError` message. It needs a completed handshake, so a timeout is doubled."""
    with closing(KafkaTopic(url)) as topic, pytest.raises(ConfigError, match="Check the") as caught:
        for timeout in (1, 2, 4, 8, 16):
            monkeypatch.setattr(connection, "TIMEOUT", timeout)
            try:
                topic.waiting({})
            except UnavailableError:
                if timeout == 16:
                    raise
    return str(caught.value)


@pytest.mark.parametrize("mechanism", ["PLAIN", *SCRAM_MECHANISMS])
def test_password_authentication_over_tls(sasl_url, set_variables, debug_log, mechanism):
    set_variables(SASL_MECHANISM=mechanism)
    assert_can_write_and_read(sasl_url)
    assert "Bootstrap complete" in debug_log.text and SECRET not in debug_log.text


def test_client_certificate_authentication(broker, set_variables, monkeypatch):
    set_variables(CA_FILE=broker.certificate_path)
    with monkeypatch.context() as patch:
        assert "CERTIFICATE" in capture_rejection(broker.urls["MTLS"], patch)
    set_variables(CERT_FILE=broker.certificate_path, KEY_FILE=broker.key_path)
    assert_can_write_and_read(broker.urls["MTLS"])


@pytest.mark.parametrize(
    ("variables", "expected_cause"),
    [
        ({"PASSWORD": WRONG_SECRET}, "SaslAuthenticationFailed"),
        ({"CA_FILE": ""}, "CERTIFICATE_VERIFY_FAILED"),
        ({"USERNAME": "bob"}, "ACLs"),
    ],
)
def test_a_rejection_names_its_cause_and_no_secret(
    sasl_url, set_variables, monkeypatch, debug_log, variables, expected_cause
):
    set_variables(SASL_MECHANISM="SCRAM-SHA-512", **variables)
    message = capture_rejection(sasl_url, monkeypatch)
    assert expected_cause in message and "s3cret" not in message + debug_log.text


def test_check_passes_without_describe_configs(sasl_url, tmp_path):
    config = {"name": "m", "store": str(tmp_path), "mlflow": False, "data": {"stream": sasl_url}}
    report = cl.check(config | {"label": {"column": "y"}, "features": {"numeric": ["x"]}})
    messages = "\n".join(f"{finding.level}: {finding.message}" for finding in report.findings)
    assert report.ok, messages
    assert f"warning: the retention of {sasl_url} is not checked" in messages
    assert "for ever" not in messages


def test_oauth_clients_share_one_token(sasl_url, token_endpoint, set_variables, debug_log):
    set_variables(OAUTH_SCOPE="kafka", OAUTH_EXTENSIONS="logicalCluster=lkc-1, identityPoolId=p")
    assert_can_write_and_read(sasl_url)
    assert token_endpoint.forms == [{"grant_type": ["client_credentials"], "scope": ["kafka"]}]
    provider = connection.build_settings(sasl_url)["sasl_oauth_token_provider"]
    assert provider.extensions() == {"logicalCluster": "lkc-1", "identityPoolId": "p"}
    assert SECRET not in debug_log.text and provider.token() not in debug_log.text


def test_an_open_connection_reauthenticates_with_a_new_token(sasl_url, token_endpoint):
    token_endpoint.stated_lifetime = 0.01
    with closing(KafkaTopic(sasl_url)) as topic:
        retry_while_unavailable(lambda: fetch_first_value(topic))
        request_count = len(token_endpoint.forms)
        wait_until(lambda: len(token_endpoint.forms) >= request_count + 3)
        assert retry_while_unavailable(lambda: fetch_first_value(topic)) == encode_row(0)


def test_the_broker_rejects_an_expired_token(sasl_url, token_endpoint, monkeypatch):
    token_endpoint.actual_lifetime = -3600
    assert "invalid_token" in capture_rejection(sasl_url, monkeypatch)


def test_token_endpoint_failures(token_endpoint, set_variables, monkeypatch):
    provider = connection.build_settings(UNUSED_URL)["sasl_oauth_token_provider"]
    token, now = provider.token(), time.time()
    token_endpoint.error_status = 503
    monkeypatch.setattr(oauth, "time", SimpleNamespace(time=lambda: now))
    now += 3000
    assert provider.token() == token and len(token_endpoint.forms) == 2
    now += 1000
    with pytest.raises(UnavailableError, match="HTTP 503"):
        provider.token()
    token_endpoint.error_status = None
    set_variables(OAUTH_CLIENT_SECRET=WRONG_SECRET)
    with pytest.raises(ConfigError, match=r"HTTP 401 \(invalid_client\)") as caught:
        KafkaTopic(UNUSED_URL).waiting({})
    assert WRONG_SECRET not in str(caught.value)


@pytest.mark.parametrize(
    ("host", "expected_region"),
    [
        ("b-1.orders.abc123.c2.kafka.eu-west-1.amazonaws.com", "eu-west-1"),
        ("boot-abc123.c1.kafka-serverless.us-west-2.amazonaws.com", "us-west-2"),
        ("127.0.0.1", "us-east-1"),
    ],
)
def test_an_msk_token_is_signed_for_the_region_of_the_host(aws_environment, host, expected_region):
    settings = connection.build_settings(f"kafka://{host}:9098/t")  # Opens no connection.
    assert settings["security_protocol"] == "SASL_SSL"
    token = settings["sasl_oauth_token_provider"].token()
    query = parse_qs(urlsplit(base64.urlsafe_b64decode(token + "===").decode()).query)
    assert query["Action"] == ["kafka-cluster:Connect"]
    assert query["X-Amz-Credential"][0].endswith(f"/{expected_region}/kafka-cluster/aws4_request")


def test_an_msk_token_is_sent_as_a_bearer_token(aws_environment):
    """Only MSK can verify the signature, so this reads the client's first SASL message."""
    settings = connection.build_settings(UNUSED_URL)
    assert settings["sasl_mechanism"] == "OAUTHBEARER"
    message = SaslMechanismOAuth(**settings).auth_bytes().decode()
    token = message.removeprefix("n,,\x01auth=Bearer ").rstrip("\x01")
    assert b"Action=kafka-cluster%3AConnect" in base64.urlsafe_b64decode(token + "===")


def test_msk_without_credentials_or_the_extra(aws_environment, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(UnavailableError, match="found no AWS credentials"):
        KafkaTopic(UNUSED_URL).waiting({})
    monkeypatch.setitem(sys.modules, "aws_msk_iam_sasl_signer", None)
    with pytest.raises(ConfigError, match="needs the msk extra"):
        connection.build_settings(UNUSED_URL)


@pytest.mark.parametrize(
    ("variables", "expected_message"),
    [
        ({"USERNAME": "alice"}, "requires CL_KAFKA_PASSWORD"),
        ({"SASL_MECHANISM": "oauthbearer"}, "requires CL_KAFKA_OAUTH_TOKEN_URL and"),
        ({"SASL_MECHANISM": "GSSAPI"}, "must be one of"),
        (
            {"OAUTH_TOKEN_URL": "token", "OAUTH_CLIENT_ID": "a", "OAUTH_CLIENT_SECRET": "b"},
            r"must be an http\(s\):// URL",
        ),
    ],
)
def test_invalid_variables_are_named(set_variables, variables, expected_message):
    set_variables(**variables)
    with pytest.raises(ConfigError, match=expected_message):
        KafkaTopic(UNUSED_URL).waiting({})


def test_credentials_in_a_url_are_rejected_and_not_repeated():
    with pytest.raises(ConfigError, match="kafka://HOST:PORT/TOPIC") as caught:
        connection.build_settings(f"kafka://alice:{SECRET}@127.0.0.1:1/t")
    assert SECRET not in str(caught.value)
