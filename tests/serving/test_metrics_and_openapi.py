import re

from openapi_spec_validator import validate
from prometheus_client.parser import text_string_to_metric_families

from cl_runtime.serving.http import schemas
from tests.support.publishing import make_config


def sum_metric(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def test_each_replica_returns_metrics_of_all_replicas(serve, client, toy):
    other = serve(toy.config)
    client.get_predictions([{}] * 3)
    other.get_predictions([{}] * 4)
    other.predict([{"x": "many"}])
    other.get("/metrics")
    for replica in client, other:
        assert sum_metric(replica, "cl_rows_total", model="toy", by="champion") == 7
        assert sum_metric(replica, "cl_requests_total", route="predict", code="400") == 1
        assert sum_metric(replica, "cl_request_seconds_count") == 3
        assert sum_metric(replica, "cl_champion_version") == 1


def test_openapi_document_matches_responses(client):
    response = client.get("/openapi.json")
    validate(document := response.json())
    feedback = document["paths"]["/v1/models/{name}/feedback"]["post"]
    assert feedback["security"] == [{"control": []}]
    assert [(p["name"], p["in"]) for p in feedback["parameters"]] == [("name", "path")]
    bodies = feedback["requestBody"], feedback["responses"]["200"], feedback["responses"]["default"]
    references = [body["content"]["application/json"]["schema"]["$ref"] for body in bodies]
    assert [name.rpartition("/")[2] for name in references] == ["Labels", "Accepted", "Error"]
    assert "security" not in document["paths"]["/v2/health/live"]["get"]
    referenced_schemas = set(re.findall(r'"#/components/schemas/(\w+)"', response.text))
    assert referenced_schemas == set(document["components"]["schemas"])
    operations = [o["operationId"] for path in document["paths"].values() for o in path.values()]
    assert len(set(operations)) == len(operations) > 10
    for schema, actual in (
        (schemas.Predictions, client.predict([{}])),
        (schemas.Models, client.get("/v1/models")),
    ):
        assert schema.model_validate(actual.json()).model_dump(exclude_unset=True) == actual.json()


def test_docs_page_is_self_contained_and_escapes_names(serve, tmp_path):
    client = serve(make_config(tmp_path, features={"numeric": ["<b>it's</b>"]}))
    page = client.get("/docs").text
    assert "/v1/models/toy/predict" in page and "&lt;b&gt;" in page
    assert not re.search(r"<b>|<script|src=|href=\"http", page)
