"""A run's operations take effect in the order sent and exactly once, whatever is retried."""

import itertools
import socket
import threading
from contextlib import suppress

import grpc
import pytest

import tinsmith
from tests.support.services import ADAM, PROBE, batch, close, probe, sft_datum, train
from tinsmith._transport import encode
from tinsmith.v1 import operations_pb2 as ops
from tinsmith.v1 import service_pb2 as pb


class LossyProxy:
    """Passes requests on, but cuts the connection in place of every third reply that holds `marker`."""

    def __init__(self, service, marker):
        self._marker, port = marker, int(service.url.rpartition(":")[2])
        self.cuts, self._replies, self._port = 0, itertools.count(), port
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"grpc://127.0.0.1:{self.listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, server = self.listener.accept()[0], socket.create_connection(("127.0.0.1", self._port))
                for ends in [(client, server, False), (server, client, True)]:
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, lossy):
        with suppress(OSError), source:
            while data := source.recv(1 << 16):
                if lossy and self._marker in data and next(self._replies) % 3 == 0:
                    self.cuts += 1
                    break
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


def test_pipelined_calls_take_effect_in_order(new_run):
    awaited = new_run()
    expected = [probe(train(awaited, [seed])) for seed in range(10)]
    pipelined, probes = new_run(), []
    for seed in range(10):
        pipelined.forward_backward(batch(seed), "cross_entropy")
        pipelined.optim_step(ADAM)
        probes.append(pipelined.forward([sft_datum(PROBE)], "cross_entropy"))
    assert [future.result().loss_fn_outputs[0]["logprobs"].tolist() for future in probes] == expected
    assert not close(expected[0], expected[1])


def test_lost_replies_are_retried_and_nothing_happens_twice(service, model, new_run):
    proxy = LossyProxy(service, b"run-")
    with proxy.listener, tinsmith.ServiceClient(base_url=proxy.url, api_key=service.key) as client:
        runs_before = new_run_count(service)
        trainer = client.create_lora_training_client(model, rank=4, seed=0)
        assert (proxy.cuts, new_run_count(service)) == (1, runs_before + 1)
        assert probe(train(trainer, range(6))) == probe(train(new_run(), range(6)))
        sampler = trainer.save_weights_and_get_sampling_client()
        for _ in range(4):
            assert len(sampler.sample([1, 2], 2, tinsmith.SamplingParams(max_tokens=2)).result().sequences) == 2
    assert proxy.cuts >= 10


def test_a_delete_whose_reply_was_lost_succeeds(service, client, new_run):
    trainer = new_run()
    path = trainer.save_state("doomed").result().path
    for call, name in [("delete_checkpoint_from_tinker_path", path), ("delete_training_run", trainer.model_id)]:
        proxy = LossyProxy(service, b"grpc-status")
        with proxy.listener, tinsmith.ServiceClient(base_url=proxy.url, api_key=service.key) as lossy:
            getattr(lossy.create_rest_client(), call)(name).result()
        assert proxy.cuts == 1
        with pytest.raises(tinsmith.NotFoundError):
            getattr(client.create_rest_client(), call)(name).result()


def new_run_count(service):
    with service.client() as client:
        return client.create_rest_client().list_training_runs().result().cursor.total_count


def test_a_key_means_one_operation(service, new_run):
    run_id = new_run().model_id

    def submit(sequence, operation):
        operation.sequence = sequence
        request = pb.SubmitOperationsRequest(run_id=run_id, epoch=1, operations=[operation])
        return call("SubmitOperations", request).statuses[0].id

    with service.raw() as call:
        first, other = (encode.batch(batch(seed), "cross_entropy", None)[0] for seed in (0, 1))
        assert submit(1, first) == submit(1, first)
        step = submit(5, encode.optim_step(ADAM))  # A gap is allowed.
        assert submit(5, encode.optim_step(ADAM)) == step
        for sequence, operation, words in [
            (1, other, "other content"),
            (3, ops.Operation(zero_grad={}), "out of order"),
        ]:
            with pytest.raises(grpc.RpcError, match=words):
                submit(sequence, operation)
    with service.client() as client:
        assert probe(client.attach_training_client(run_id)) == probe(train(new_run(), [0]))


def test_reattaching_shuts_out_the_old_writer(client, new_run):
    old = train(new_run(), [0])
    new = client.attach_training_client(old.model_id)
    with pytest.raises(tinsmith.ConflictError, match="another client has attached"):
        old.forward_backward(batch(7), "cross_entropy").result()
    assert probe(train(new, [1])) == probe(train(new_run(), [0, 1]))


def test_a_request_id_means_one_operation_too(service, new_run):
    run_id = new_run().model_id
    first, other = (encode.batch(batch(seed), "cross_entropy", None)[0] for seed in (0, 1))

    def submit(operation, request_id="", epoch=0):
        operation.request_id = request_id
        request = pb.SubmitOperationsRequest(run_id=run_id, epoch=epoch, operations=[operation])
        return call("SubmitOperations", request).statuses[0].id

    with service.raw() as call, service.client() as client:
        assert submit(ops.Operation(zero_grad={})) != submit(ops.Operation(zero_grad={}))
        assert submit(first, "batch") == submit(first, "batch")
        step = submit(encode.optim_step(ADAM), "step")
        assert probe(client.attach_training_client(run_id)) == probe(train(new_run(), [0]))
        assert submit(encode.optim_step(ADAM), "step") == step
        for arguments, words in [
            ((other, "batch"), "other content"),
            ((other, "new"), "numbers its operations"),
            ((other, "new", 1), "another client has attached"),
            ((ops.Operation(sequence=9, zero_grad={}),), "within an epoch"),
            ((ops.Operation(sequence=9, zero_grad={}), "both", 2), "not both"),
        ]:
            with pytest.raises(grpc.RpcError, match=words):
                submit(*arguments)
