# SPDX-License-Identifier: Apache-2.0
"""vLLM's flags on `hostler serve`, seen through `--print-manifest`."""

import codecs
import json
import shlex

import jsonschema
import pytest
import yaml
from typer.testing import CliRunner

from hostler_api.crd import structural_schema
from hostler_api.defaults import Defaults
from hostler_api.deployment import DeploymentSpec, WrittenDeployment
from hostler_api.errors import HostlerError
from hostler_operator.cli import app
from hostler_operator.commands import serve_flags
from hostler_operator.manifests import parse, read_deployments
from hostler_operator.resources.revision import make_revision, revision_name
from hostler_operator.vllm.flags import FIELD_FLAGS, REMARKS
from tests.support.deployments import CHECKOUT, VLLM, deployment, manifest, merged
from tests.support.vllm_commands import COMMANDS, OLDER_COMMANDS

MODEL = {"model": {"source": "hf://org/Model-7B", "names": ["org/Model-7B"]}}
SPEC_SCHEMA = jsonschema.Draft4Validator(structural_schema(DeploymentSpec))


@pytest.fixture(autouse=True)
def _a_machine_with_no_gpu_or_key(monkeypatch, tmp_path):
    monkeypatch.setattr(serve_flags, "NVIDIA_DEVICE", tmp_path / "nvidiactl")
    monkeypatch.chdir(tmp_path)
    for name in ("HOSTLER_API_KEY", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)


def serve(command, beside=None):
    subject = ["org/Model-7B"] if beside is None else ["-f", "-"]
    words = ["serve", *subject, "--print-manifest", *shlex.split(command)]
    return CliRunner().invoke(app, words, input=json.dumps(beside), catch_exceptions=False)


def printed(command, beside=None):
    result = serve(command, beside)
    assert result.exit_code == 0, result.output
    document = yaml.safe_load(result.stdout)
    SPEC_SCHEMA.validate(document["spec"])
    parse(WrittenDeployment, document, "It")
    return document


def refusal(command, beside=None):
    with pytest.raises(HostlerError) as caught:
        serve(command, beside)
    return caught.value.message


def fields_of(document):
    return {name: value for name, value in document["spec"].items() if value and name != "resources"}


@pytest.mark.parametrize(("command", "fields"), (COMMANDS | OLDER_COMMANDS).items(), ids=lambda _: "")
def test_a_command_sets_its_fields_and_no_others(command, fields):
    assert fields_of(printed(command)) == merged(MODEL, fields)


@pytest.mark.parametrize("fields", COMMANDS.values(), ids=lambda _: "")
def test_the_flags_that_vllm_is_given_read_back_as_the_same_fields(fields):
    fields = merged(MODEL, fields)
    fields.get("kvCache", {}).pop("dram", None)
    if "blocks" in fields.get("kvCache", {}):
        fields["kvCache"]["blockSize"] = 64
    _, *words = json.loads(make_revision(deployment(**VLLM, **fields), Defaults()).files["settings.json"])[
        "vllm"
    ]
    words = [word for word in words if not word.startswith("--middleware")]
    assert fields_of(printed(shlex.join(words))) == fields


def test_flags_replace_a_manifests_fields_and_keep_the_rest():
    before = manifest(
        engine={"maxModelLen": 512, "maxSequences": 2, "hfOverrides": {"a": 1}},
        resources={"limits": {"nvidia.com/gpu": 1, "memory": "8Gi"}},
    )
    after = manifest(
        engine={"maxSequences": 2, "hfOverrides": {"b": 2}},
        resources={"limits": {"nvidia.com/gpu": 4, "memory": "8Gi"}},
        parallelism={"tensor": 4},
    )
    assert printed("--max-model-len auto -tp 4 --hf-overrides.b 2", beside=before) == after
    assert "spec.vllm.args" in refusal("--tool-call-parser hermes", beside=manifest(**VLLM))


@pytest.mark.parametrize("path", sorted((CHECKOUT / "examples").glob("*.yaml")), ids=lambda path: path.name)
def test_an_example_is_printed_as_the_same_revision(path):
    for example in read_deployments(path):
        again = printed("", beside=example.model_dump(mode="json", exclude_unset=True))
        assert revision_name(parse(WrittenDeployment, again, "It")) == revision_name(example)


def test_each_override_makes_a_revision_and_only_then_reaches_the_engines_config():
    overrides = [
        {"engine": {"hfOverrides": {"rope_theta": 5}}},
        {"engine": {"hfOverrides": {"rope_theta": 6}}},
        {"server": {"chatTemplate": "{{ messages }}"}},
        {"server": {"defaultChatTemplateKwargs": {"a": False}}},
        {"server": {"generationConfig": "Neutral"}},
        {"server": {"overrideGenerationConfig": {"topK": 0}}},
    ]
    plain = make_revision(deployment(), Defaults())
    revisions = [make_revision(deployment(**fields), Defaults()) for fields in overrides]
    assert len({revision.name for revision in [plain, *revisions]}) == len(overrides) + 1
    assert not {"engine", "server"} & plain.engine_config.keys()
    assert [each.engine_config for each in revisions] == [
        plain.engine_config | fields for fields in overrides
    ]


@pytest.mark.parametrize(
    ("command", "gpus"), [("", None), ("-tp 4 -pp 2 --nnodes 2", 4), ("--gpu-memory-utilization 0.9", 1)]
)
def test_the_manifest_asks_for_gpus_or_says_that_it_does_not(command, gpus):
    assert printed(command)["spec"].get("resources") == (gpus and {"limits": {"nvidia.com/gpu": gpus}})
    assert ("asks for no GPU" in serve(command).stderr) == (gpus is None)
    serve_flags.NVIDIA_DEVICE.touch()
    assert printed(command)["spec"]["resources"] == {"limits": {"nvidia.com/gpu": gpus or 1}}


@pytest.mark.parametrize(
    ("served", "name"),
    [("org/GLM-5.2", "glm-5-2"), ("7B", "model-7b"), ("模型", "model"), ("a." * 50, "a-" * 19 + "a")],
)
def test_any_model_name_gives_a_valid_object_name(served, name):
    assert printed(f"--served-model-name {served}")["metadata"] == {"name": name}


def test_a_key_becomes_a_secrets_name_and_is_never_printed(monkeypatch):
    result = serve("--api-key s3cret1 s3cret2 --hf-token=s3cret3")
    spec = yaml.safe_load(result.stdout)["spec"]
    assert spec["auth"] == {"secretRef": {"name": "model-7b-key", "key": "apiKey"}}
    assert spec["model"]["tokenSecretRef"] == {"name": "model-7b-hub", "key": "token"}
    assert "kubectl create secret generic model-7b-key" in result.stderr
    mistakes = ["--api-kye=s3cret", "--api-kye s3cret", "--api-key=a s3cret", "--api-key s3cret ''"]
    mistakes += ["--api-key -s3cret", "--api-key a -s3cret", "--hf-token -s3cret", "--api-key -fs3cret"]
    assert (
        "auth" in printed("--api-key=-s3cret")["spec"] and "auth" in printed("--api-key a -tp=1 -O3")["spec"]
    )
    assert "s3cret" not in result.output + "".join(map(refusal, mistakes))
    monkeypatch.setenv("VLLM_API_KEY", "s3cret")
    assert "auth" in printed("")["spec"]


def test_a_collector_becomes_a_variable_of_the_pod():
    url = "http://collector:4318/v1/traces"
    variables = [{"name": "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "value": url}]
    assert printed(f"--otlp-traces-endpoint {url}")["spec"]["pod"] == {"env": variables}


def test_the_method_none_turns_speculation_off_and_gives_vllm_no_flag():
    off = {"speculation": {"method": "None"}}
    assert printed("--spec-method none")["spec"]["engine"] == off
    revision = make_revision(deployment(**VLLM, engine=off), Defaults())
    assert "specul" not in " ".join(json.loads(revision.files["settings.json"])["vllm"])


def test_what_is_needless_or_ignored_is_noted():
    notes = serve(
        "--enable-auto-tool-choice --tool-call-parser hermes --spec-method ngram -sc.prompt_lookup_max 4 "
        "--override-generation-config.presence_penalty 1.5"
    ).stderr
    assert "Not needed: --enable-auto-tool-choice, --tool-call-parser. Tool calls" in notes
    assert "Ignored in --speculative-config: prompt_lookup_max." in notes
    assert "Ignored in --override-generation-config: presence_penalty." in notes


def test_every_refused_flag_is_reported_at_once_with_its_alternative():
    values = {"none": "", "word": "x", "words": "x y", "object": "{}"}
    refused = [
        (*item, remark.text) for remark in REMARKS if remark.is_refusal for item in remark.flags.items()
    ]
    message = refusal(" ".join(f"{name} {values[kind.form]}" for name, kind, _ in refused))
    assert message.splitlines()[1:] == [f"  {name} cannot be honoured. {text}" for name, _, text in refused]


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("--max-model-length 8", "--max-model-length is unknown. Did you mean --max-model-len?"),
        ("--enable-dbo", "runtime: VLLM takes vLLM's others"),
        ("--max-model-len", "--max-model-len needs a value."),
        ("--served-model-name --dtype half", "--served-model-name needs a value."),
        ("--max-model-len 1.5K", "must be a whole number"),
        ("--max-model-len 8", "--max-model-len (spec.engine.maxModelLen): Input should be greater"),
        ("-tp 4 -dcp 3", "--decode-context-parallel-size (spec.parallelism.decodeContext): must divide"),
        ("--gpu-memory-utilization nan", "must be a number"),
        ("--kv-cache-dtype fp8_e5m2", "Use one of: auto"),
        ("--hf-overrides {a:1}", "Put single quotes around it."),
        ("--hf-overrides [1]", "must be a JSON object"),
        ("--hf-overrides.a.b null", "sets 'b' to null"),
        ("--hf-overrides.a NaN", "--hf-overrides (spec.engine.hfOverrides)"),
        (f"--hf-overrides{'.a' * 9} 1", "must not nest"),
        (f"--hf-overrides{'.a' * 5000} 1", "dotted keys"),
        ("--dtype.a half", "has no dotted form"),
        ("--enable-prefix-caching=false", "takes no value"),
        ("-sc.method eagle3 -sc.model a/b", "Use the method mtp"),
        ("-sc.method mtp -sc.model a/b", "needs no other model"),
        ("-sc.method mtp --spec-tokens 32", "--speculative-config (spec.engine.speculation.depth)"),
        ("--override-generation-config.top_p 2", "(spec.server.overrideGenerationConfig.topP)"),
        ("--chat-template absent.jinja", "--chat-template: Cannot read absent.jinja"),
        ("--otlp-traces-endpoint grpc://localhost:4317", "OTLP over HTTP"),
        ("-q bitsandbytes", "-q cannot be honoured"),
        ("another/model", "Only MODEL may stand alone."),
    ],
    ids=lambda text: text[:30],
)
def test_bad_flags_are_refused_by_name(command, complaint):
    assert complaint in refusal(command)


def test_a_template_is_read_from_a_file_as_windows_saves_it(tmp_path):
    (tmp_path / "chat.jinja").write_bytes(codecs.BOM_UTF8 + "{{ é }}\r\n: no\r\n".encode())
    assert printed("--chat-template chat.jinja")["spec"]["server"] == {"chatTemplate": "{{ é }}\n: no\n"}


def test_the_command_line_wins_over_vllms_config_file(tmp_path):
    flags = {"max_model_len": "4K", "tensor-parallel-size": 2, "served-model-name": ["a", "b"], "port": 1}
    flags |= {"hf-overrides": {"a": 1}, "trust-remote-code": True, "enable-lora": False}
    (tmp_path / "flags.yaml").write_text(yaml.safe_dump(flags))
    fields = {"model": {"names": ["a", "b"]}, "parallelism": {"tensor": 4}}
    fields |= {"engine": {"maxModelLen": 4096, "hfOverrides": {"a": 1}}}
    assert fields_of(printed("-tp 4 --config flags.yaml")) == merged(MODEL, fields)
    (tmp_path / "flags.yaml").write_text(yaml.safe_dump(manifest()))
    assert "For a manifest, use -f." in refusal("--config flags.yaml")


def test_the_help_names_each_flag_and_its_field():
    shown = serve("--unheard-of --help").output
    assert [flag.name for flag in FIELD_FLAGS if flag.name not in shown or flag.path not in shown] == []
