"""Reaching a TLS port that has a private CA, and the mistakes on the way."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import trustme

import tinsmith
from tinsmith.v1 import service_pb2 as pb
from tinsmith.v1 import service_pb2_grpc

KEY = "tml-key"


class Stub(service_pb2_grpc.TinsmithServiceServicer):
    """Enough of a service to answer, which starts far sooner than a whole one."""

    def ListModels(self, request, context):
        return pb.ListModelsResponse(models=[pb.Model(name="tiny")])

    def OpenSampler(self, request, context):
        return pb.OpenSamplerResponse(sampler_id="base:tiny", base_model="tiny")

    def SampleStream(self, bundles, context):
        for bundle in bundles:
            yield pb.SampleStreamResponse(outcomes={id_: {"response": {}} for id_ in bundle.requests})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("certificates")


@pytest.fixture(scope="module")
def ports(folder):
    ca, server = trustme.CA(), grpc.server(ThreadPoolExecutor(2))
    ca.cert_pem.write_to_path(folder / "ca.pem")
    trustme.CA().cert_pem.write_to_path(folder / "other.pem")
    service_pb2_grpc.add_TinsmithServiceServicer_to_server(Stub(), server)

    def listen(name):
        issued = ca.issue_cert(name)
        pair = issued.private_key_pem.bytes(), issued.cert_chain_pems[0].bytes()
        return server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))

    ports = {
        "tls": listen("127.0.0.1"),
        "misnamed": listen("tin.test"),
        "plain": server.add_insecure_port("127.0.0.1:0"),
    }
    server.start()
    yield ports
    server.stop(None).wait()


def models(url, **options):
    with tinsmith.ServiceClient(base_url=url, api_key=KEY, **options) as client:
        return [model.model_name for model in client.get_server_capabilities().supported_models]


def test_the_argument_beats_the_variable_which_a_plain_url_does_not_read(ports, folder, monkeypatch):
    url = f"grpcs://127.0.0.1:{ports['tls']}"
    monkeypatch.setenv("TINSMITH_CA_FILE", str(folder / "ca.pem"))
    assert models(url) == ["tiny"]
    monkeypatch.setenv("TINSMITH_CA_FILE", str(folder / "missing.pem"))
    assert models(url, ca_file=folder / "ca.pem") == models(f"grpc://127.0.0.1:{ports['plain']}") == ["tiny"]
    with pytest.raises(tinsmith.BadRequestError, match=r"TINSMITH_CA_FILE is .*missing\.pem.*cannot be read"):
        models(url)


def test_a_pickled_sampler_keeps_its_ca(ports, folder, monkeypatch):
    monkeypatch.setenv("TINSMITH_API_KEY", KEY)
    with tinsmith.ServiceClient(base_url=f"grpcs://127.0.0.1:{ports['tls']}", ca_file=folder / "ca.pem") as client:
        pickled = pickle.dumps(client.create_sampling_client(base_model="tiny"))
    assert pickle.loads(pickled).compute_logprobs([1]).result() == []


@pytest.mark.parametrize(
    ("scheme", "port", "ca", "words"),
    [
        ("grpcs", "tls", None, "not trusted: set TINSMITH_CA_FILE"),
        ("grpcs", "tls", "other.pem", "not trusted"),
        ("grpcs", "misnamed", "ca.pem", "certificate is not for 127.0.0.1"),
        ("grpcs", "plain", "ca.pem", "does not use TLS: use grpc://"),
        ("grpc", "tls", None, "expects TLS: use grpcs://"),
    ],
)
def test_a_mistake_is_named_at_the_first_try(ports, folder, scheme, port, ca, words):
    with pytest.raises(tinsmith.APIConnectionError, match=words):
        models(f"{scheme}://127.0.0.1:{ports[port]}", ca_file=ca and folder / ca, retry_seconds=0)


@pytest.mark.parametrize(
    "content", [b"", b"\x30\x82\xff", b"-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"]
)
def test_a_file_without_a_certificate_is_refused(ports, tmp_path, content):
    (tmp_path / "ca.pem").write_bytes(content)
    with pytest.raises(tinsmith.BadRequestError, match=r"ca_file is .*no certificate"):
        models(f"grpcs://127.0.0.1:{ports['tls']}", ca_file=tmp_path / "ca.pem")


def test_a_ca_for_a_plain_url_is_refused(ports, folder):
    with pytest.raises(tinsmith.BadRequestError, match="use grpcs://"):
        models(f"grpc://127.0.0.1:{ports['plain']}", ca_file=folder / "ca.pem")
