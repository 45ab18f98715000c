"""Every job file and configuration that we show to users is one that we accept."""

import json
import re
from pathlib import Path
from textwrap import dedent

import jsonschema
import pytest
import yaml

from supervisor.files.config import Config, TimingSection, load_config
from supervisor.files.job import JobFile, load_job
from supervisor.files.job_sections import Checkpoint, Container, Policy, Resources
from supervisor.files.reader import read_document
from supervisor.files.schema import job_schema
from supervisor.files.service_section import Service
from supervisor.files.skypilot import convert
from supervisor.files.validation import validate

ROOT = Path(__file__).parents[2]
FENCE = re.compile(r"^( *)```ya?ml\b(.*)\n((?s:.*?))^\1```", re.MULTILINE)
DUMMY = "dummy-value-of-some-length"


def fences():
    for page in sorted([ROOT / "README.md", *ROOT.glob("docs/**/*.md")]):
        text = page.read_text()
        for match in FENCE.finditer(text):
            line = text.count("\n", 0, match.start()) + 1
            yield pytest.param(match[2], dedent(match[3]), id=f"{page.name}:{line}")


def required_envs(document):
    envs = document.data.get("envs") or {}
    return {name: DUMMY for name, value in envs.items() if value is None}


def check_config(path, monkeypatch):
    for name in re.findall(r"\$\{(\w+)\}", path.read_text()):
        is_url = name.endswith("URL")
        scheme = "redis" if "REDIS" in name else "https"
        monkeypatch.setenv(name, f"{scheme}://example.com" if is_url else DUMMY)
    load_config(path, path.parent)


@pytest.mark.parametrize(("heading", "text"), list(fences()))
def test_yaml_in_the_docs_is_valid(heading, text, write, monkeypatch):
    title = re.search('title="(.+)"', heading)
    assert title, 'mark the fence title="job.yaml", title="config.yaml" or with another title'
    path = write(text)
    if title[1] == "job.yaml":
        # Not load_job: the paths in a page's examples exist only on the reader's disk.
        document = read_document(path)
        document.data["envs"] = (document.data.get("envs") or {}) | required_envs(document)
        validate(JobFile, document)
        jsonschema.validate(yaml.load(text, _DatesAsText), job_schema())
    elif title[1] == "config.yaml":
        check_config(path, monkeypatch)


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("examples/**/*.y*ml")), ids=lambda path: str(path.relative_to(ROOT))
)
def test_the_examples_are_valid(path, monkeypatch):
    if path.name.startswith("config"):
        check_config(path, monkeypatch)
    else:
        load_job(path, required_envs(read_document(path)))
        jsonschema.validate(yaml.load(path.read_text(), _DatesAsText), job_schema())


def test_the_skypilot_page_shows_what_convert_prints(write):
    task, job = (match[3] for match in FENCE.finditer((ROOT / "docs/skypilot.md").read_text()))
    assert convert(write(task)).text == job


@pytest.mark.parametrize(
    ("page", "models"),
    [
        ("job-file.md", [JobFile, Resources, Checkpoint, Policy, Container, Service]),
        ("configuration.md", [Config, TimingSection]),
    ],
)
def test_every_key_is_documented(page, models):
    text = (ROOT / "docs" / page).read_text()
    assert [key for model in models for key in model.model_fields if f"`{key}`" not in text] == []


def test_the_published_schema_is_current():
    published = json.loads((ROOT / "docs/job.schema.json").read_text())
    assert published == job_schema(), "supervisorctl schema > docs/job.schema.json"


@pytest.mark.parametrize("job", [{}, {"run": "x", "policy": {"work": 5}}, {"run": "x", "nme": "a"}])
def test_the_schema_refuses_what_we_refuse(job):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(job, job_schema())


class _DatesAsText(yaml.SafeLoader):
    """As editors read YAML."""


_DatesAsText.add_constructor("tag:yaml.org,2002:timestamp", yaml.SafeLoader.construct_yaml_str)
