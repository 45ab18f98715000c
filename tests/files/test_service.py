"""`service:` in a job file."""

import pytest

from supervisor.files.errors import FileError
from supervisor.files.job import JobFile, load_job


@pytest.fixture
def load(tmp_path):
    def load(text):
        (path := tmp_path / "job.yaml").write_text(f"run: ./serve\n{text}\n")
        return load_job(path)

    return load


@pytest.mark.parametrize(
    ("text", "replicas", "availability"),
    [
        ("{ready: /health}", (1, 1, None), 0.99),
        ("{replicas: 3, availability: 99.5%, retry: false}", (3, 3, None), 0.995),
        ("{replicas: {min: 2, max: 8, in_flight: 16}, availability: 0.9}", (2, 8, 16), 0.9),
        ("{availability: 100 %, api: openai, port: 8000}", (1, 1, None), 1),
    ],
)
def test_a_service_reads_the_same_after_the_trip_to_the_daemon(load, text, replicas, availability):
    file = load(f"service: {text}")
    assert tuple(file.service.replicas.model_dump().values()) == replicas
    assert file.service.availability == availability
    assert JobFile.model_validate_json(file.model_dump_json()) == file


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("service: {replicas: 0}", "service.replicas: should be a number from 1 to 200"),
        ("service: {replicas: {min: 1, max: 4}}", "needs in_flight"),
        ("service: {replicas: {min: 4, max: 2, in_flight: 1}}", "replicas.min: 4 is more than"),
        ("service: {replicas: 2, on_demand_base: 3}", "on_demand_base: is more than the 2"),
        ("service: {availability: 99.5}", "such as 99.5%"),
        ("service: {ready: health}", "such as /health"),
        ("service: {wait: 1h}", "at most 10m"),
        ("service: {ready: /}\narray: 2", "array: is for a sweep or array"),
        ("service: {ready: /}\nnum_nodes: 2", "num_nodes: cannot go with service"),
        ("service: {ready: /}\npolicy: {max_runtime: 1h}", "runs until it is cancelled"),
        ("service: {ready: /}\npolicy: {on_demand_after: 1m}", "while spot is short"),
        ("service: {ready: /}\npolicy: {flex_after: 1m}", "while spot is short"),
        ("service: {ready: /}\npolicy: {market: flex}", "spot or on-demand for a service"),
        ("service: {ready: /}\npolicy: {notify: succeeded}", "never succeeds"),
        ("service: {ready: /}\ncheckpoint: {dir: runs}", "checkpoint.dir: does not apply"),
    ],
)
def test_what_makes_no_sense_for_a_service_is_refused_by_name(load, text, error):
    with pytest.raises(FileError, match=error):
        load(text)
