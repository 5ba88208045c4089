import json
import uuid

import numpy as np
import pandas as pd
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from kafka import KafkaProducer

import cl_runtime as cl
from cl_runtime.commands.init.draft import _format_flow_yaml
from cl_runtime.data import s3
from cl_runtime.data.sources.kafka import connection
from cl_runtime.errors import ConfigError, DataError

ROW_COUNT = 600


@pytest.fixture
def orders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"order_id": [f"{i:06}" for i in range(ROW_COUNT)]})
    frame["placed"] = pd.date_range("2024-01-01", periods=ROW_COUNT, freq="h")
    frame["shop"] = random.choice(["a", "b", "c"], ROW_COUNT)
    frame["price"] = random.gamma(2, 25, ROW_COUNT).round(2)
    frame["y"] = (random.logistic(size=ROW_COUNT) < frame["price"] / 30 - 3) * 1
    return frame


def run_init(frame, label="y", **options):
    frame.to_csv("rows.csv", index=False)
    return cl.init("rows.csv", label, **options)


def test_each_column_gets_a_role_or_an_exclusion_reason(orders):
    random = np.random.default_rng(1)
    result = run_init(
        orders.assign(
            known=orders["placed"] + pd.Timedelta("2h"),
            blank=None,
            country="fr",
            mass=[f"{value:.1f} kg" for value in 50 * random.random(ROW_COUNT)],
            line=range(ROW_COUNT),
            session=[uuid.UUID(int=i).hex + "x" for i in range(ROW_COUNT)],
            score=orders["y"] * 2 + random.random(ROW_COUNT),
            reason=np.where(orders["y"], random.choice(["big", "small"], ROW_COUNT), None),
            zip=random.choice([1001, 2002], ROW_COUNT),
            note=[f"a few words on order {i}" for i in range(ROW_COUNT)],
        )
    )
    assert result.config["data"] == {
        "history": "rows.csv",
        "id": "order_id",
        "event_time": "placed",
        "label_time": "known",
    }
    features = result.config["features"]
    assert (features["numeric"], features["categorical"]) == (["price"], ["shop", "zip"])
    reasons = {"blank": "empty", "country": "constant", "line": "order", "session": "an id"}
    reasons |= {"score": "label away", "reason": "label away", "note": "text", "mass": "unit"}
    assert result.left_out.keys() == reasons.keys()
    assert all(reasons[name] in reason for name, reason in result.left_out.items())
    assert yaml.safe_load(result.text) == result.config


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["Yes", "no", "no"], {"task": "binary"}),
        (["ham", "Spam", "ham", "ham", "ham", "NA"], {"task": "binary", "positive": "Spam"}),
        ([2, 1, 1], {"task": "binary", "positive": "2"}),
        (["a", "b", "c"], {"task": "multiclass"}),
        ([0.5, 7, 1.25], {"task": "regression"}),
    ],
)
def test_task_is_inferred_from_the_labels(orders, values, expected):
    result = run_init(orders.assign(y=values * (ROW_COUNT // len(values))))
    assert result.config["label"] == {"column": "y", **expected}
    assert result.config["data"].get("missing") == (["NA"] if "NA" in values else None)


def test_spreadsheet_csv_gives_the_same_config_as_plain_csv(orders, tmp_path):
    clean = run_init(orders).config
    text = orders.to_csv(sep=";", decimal=",", index=False, date_format="%d/%m/%Y %H:%M")
    (tmp_path / "rows.csv").write_text("Orders\n\n" + text, "utf-8-sig", newline="\r\n")
    clean["data"]["time_format"] = "%d/%m/%Y %H:%M"
    assert cl.init("rows.csv", "Y").config == clean


def test_ambiguous_or_unusable_data_raises_data_error(orders, tmp_path):
    early = orders[:200].assign(placed=orders["placed"].dt.strftime("%d/%m/%Y %H:%M"))
    for frame, label, message in [
        (early, "y", "--time-format"),
        (orders, "prize", "did you mean 'price'"),
        (orders.assign(y=1), "y", "has 1 value"),
        (orders[["order_id", "y"]], "y", "no column can be a feature"),
    ]:
        with pytest.raises(DataError, match=message):
            run_init(frame, label)
    assert run_init(early, time_format="%d/%m/%Y %H:%M").config["data"]["event_time"] == "placed"
    orders.replace("a", "é").to_csv("rows.csv", index=False, encoding="cp1252")
    with pytest.raises(DataError, match="--encoding"):
        cl.init("rows.csv", "y")
    assert cl.init("rows.csv", "y", encoding="cp1252").config["data"]["encoding"] == "cp1252"


def test_config_is_overwritten_only_with_force_and_resolves_its_data_path(orders, tmp_path):
    (tmp_path / "models").mkdir()
    odd = orders.rename(columns={"shop": "no", "price": "a: [b] #c\nd"}).assign(**{"x\ny: 1": 1})
    path = run_init(odd, out="models").path
    config = cl.load_config(path)
    assert config.data.history == str(tmp_path / "rows.csv")
    assert config.features.columns == {"no", "a: [b] #c\nd"}
    path.write_text("mine")
    with pytest.raises(ConfigError, match="exists"):
        run_init(orders, out=path)
    with pytest.raises(ConfigError, match="the data itself"):
        run_init(orders, out="rows.csv", force=True)
    assert path.read_text() == "mine"
    assert run_init(orders, out=path, force=True).text == path.read_text()


@settings(derandomize=True, deadline=None)
@given(st.text() | st.sampled_from(["on", "null", "~", "1e3", "007", "1h", "2024-01-01", ".inf"]))
def test_any_column_name_round_trips_through_yaml(name):
    assert yaml.safe_load(f"key: {_format_flow_yaml([name])}\n# {_format_flow_yaml(name)}") == {
        "key": [name]
    }


def test_list_columns_under_an_s3_prefix(orders, s3_bucket):
    lists = orders.assign(tags=[["a", "b"][: i % 3] for i in range(ROW_COUNT)])
    lists["place"] = np.random.default_rng(0).random((ROW_COUNT, 2)).tolist()
    for name, part in ("1.parquet", lists[:300]), ("2.parquet", lists[300:]):
        s3.create_boto_client().put_object(
            Bucket=s3_bucket[5:], Key=f"o/{name}", Body=part.to_parquet()
        )
    result = cl.init(f"{s3_bucket}/o/", "y")
    features = result.config["features"]
    assert (result.sampled, features["id_lists"], features["vectors"]) == (
        600,
        ["tags"],
        {"place": 2},
    )
    assert not result.left_out


def test_kafka_topic_gives_the_same_features_as_csv(orders, kafka_broker):
    url = f"kafka://{kafka_broker}/t{uuid.uuid4().hex}"
    producer = connection.create_client(KafkaProducer, url)
    for record in json.loads(orders.to_json(orient="records", date_format="iso")):
        producer.send(connection.get_topic_name(url), json.dumps(record).encode())
    producer.close()
    result = cl.init(url, "y").config
    assert (
        result["data"]["stream"] == url
        and result["features"] == run_init(orders).config["features"]
    )
