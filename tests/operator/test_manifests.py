# SPDX-License-Identifier: Apache-2.0
import json

import pytest
import yaml

from hostler_api.errors import HostlerError
from hostler_operator.manifests import read_defaults, read_deployments
from tests.support.deployments import BAD_MANIFESTS, CHECKOUT, GOOD_MANIFESTS, manifest


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "manifest.yaml"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return read_deployments(path)

    return read


@pytest.mark.parametrize(("field", "document"), BAD_MANIFESTS, ids=[field for field, _ in BAD_MANIFESTS])
def test_a_bad_manifest_is_refused_by_field(read, field, document):
    with pytest.raises(HostlerError) as refusal:
        read(document)
    (fault,) = refusal.value.message.splitlines()[1:]
    assert fault.strip().startswith(field)


@pytest.mark.parametrize("document", GOOD_MANIFESTS)
def test_its_good_neighbour_is_accepted(read, document):
    assert read(document)[0].spec.model.source == document["spec"]["model"]["source"]


@pytest.mark.parametrize("path", sorted(CHECKOUT.glob("examples/*.yaml")), ids=lambda path: path.name)
def test_the_examples_are_valid(path):
    assert len(read_deployments(path)) == 1


def test_a_misspelt_field_gets_a_suggestion(read):
    with pytest.raises(HostlerError, match=r"maxModelLength: unknown field; did you mean maxModelLen\?"):
        read(manifest(engine={"maxModelLength": 1}))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_are_read_as_editors_save_them(read, encoding):
    text = yaml.safe_dump_all([{"kind": "Secret"}, None, manifest("one"), manifest("two")])
    found = read(text.replace("\n", "\r\n").encode(encoding))
    assert [item.metadata.name for item in found] == ["one", "two"]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "holds no document with `kind: InferenceDeployment`"),
        (b"- a\n", "holds no document"),
        (b"kind: InferenceDeployment\nspec: &a {engine: *a}", "it contains itself"),
        (b"a: [", "not valid YAML"),
        (b"\xff\x00\x01", "not valid YAML"),
        (b"spec:\n  replicas: 1\n  replicas: 2\n", "replicas is set twice"),
    ],
)
def test_a_file_that_is_no_manifest_is_refused(read, content, complaint):
    with pytest.raises(HostlerError, match=complaint):
        read(content)


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(HostlerError, match=r"Cannot read .*absent\.yaml: No such file"):
        read_defaults(tmp_path / "absent.yaml")
