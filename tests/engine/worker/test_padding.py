# SPDX-License-Identifier: Apache-2.0
"""A step that is padded to a graph's shape yields what it does alone."""

import random
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hostler_api.draft_depths import DraftDepths
from hostler_api.prefill_graphs import FEW_PREFILLS, prefill_graphs, spare_chunks
from hostler_engine.distributed.pipeline import StageReceiver, StageSender, TensorSpec
from hostler_engine.protocol.sampling import Sampling
from hostler_engine.protocol.step import Chunk, RequestStart, StepPlan
from hostler_engine.scheduler.prefill_pacer import PrefillPacer
from hostler_engine.worker.graphs import GraphShape, SharedOutputs, shapes_to_capture, smallest_shape
from hostler_engine.worker.model_runner import DraftInput, ForwardOutput
from hostler_engine.worker.queued_step import QueuedStep
from tests.support.driving import Uncaptured, worker_for
from tests.support.in_process import Engine
from tests.support.models import tiny_model
from tests.support.sparse_models import ALL_CONFIGS, CONFIGS, VOCABULARY, sparse_model


def shapes_of(max_chunks, max_tokens, depth):
    max_chunks = min(max_chunks, max_tokens)
    depth = min(depth, max_tokens - 1)
    decodes, prefills = shapes_to_capture(DraftDepths(depth, depth, False, max_chunks), max_tokens)
    return sorted(decodes + prefills)


def chunks_of(counts):
    return [Chunk(slot, 0, count, True) for slot, count in enumerate(counts)]


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ([1, 1, 1], (4, 4, 0)),
        ([2], (64, 0, 4)),
        ([128], (128, 0, 4)),
        ([1, 120], (128, 8, 4)),
        ([1, 121], (256, 8, 4)),
        ([*[1] * 9, 50, 50, 50], (256, 63, 8)),
        ([1, 1016], (1024, 8, 4)),
        ([1017], (1024, 0, 4)),
        ([3072], (3072, 0, 4)),
        ([1, 2000], (2048, 8, 4)),
        ([3100], (3584, 0, 4)),
        ([2600], None),  # too much of it would be padding
        ([4097], None),
        ([2] * 7, (256, 63, 8)),
        ([2] * 8, None),
        ([*[1] * 63, 2], (256, 63, 8)),
    ],
)
def test_a_step_takes_the_smallest_shape_that_holds_it(counts, expected):
    assert smallest_shape(shapes_of(64, 8192, 0), chunks_of(counts)) == (expected and (*expected, 0))


def test_a_decode_with_fewer_drafts_has_no_shape():
    shapes = shapes_of(8, 2048, 3)
    assert smallest_shape(shapes, [Chunk(0, 0, 4, True, 3)]) == GraphShape(4, 1, 0, 3)
    assert smallest_shape(shapes, [Chunk(0, 0, 3, True, 2)]) is None


@given(st.integers(1, 300), st.integers(1, 5000), st.integers(0, 3))
def test_every_shape_is_within_the_sizes_that_the_kernels_were_bound_to(max_chunks, max_tokens, depth):
    for shape in shapes_of(max_chunks, max_tokens, depth):
        chunks = shape.pad([])
        assert len(chunks) <= max_chunks + spare_chunks(max_chunks)
        assert shape.num_decodes <= max_chunks
        assert shape.num_prefills <= max(max_chunks, FEW_PREFILLS)
        assert sum(chunk.num_tokens for chunk in chunks) == shape.num_tokens <= max_tokens
        assert len(chunks) < shape.num_tokens or not shape.num_prefills


@pytest.mark.parametrize(
    ("max_chunks", "max_tokens", "depth", "num_graphs"),
    [(8, 2048, 3, 17), (4, 1024, 0, 11), (1, 1024, 0, 9), (64, 4096, 0, 29), (256, 4096, 0, 32)],
)
def test_a_whole_chunk_has_a_graph_alone_and_as_paced_beside_a_decode(
    max_chunks, max_tokens, depth, num_graphs
):
    """The first three are the sizes of the profiles."""
    shapes = shapes_of(max_chunks, max_tokens, depth)
    graphs = prefill_graphs(DraftDepths(depth, depth, False, max_chunks), max_tokens)
    assert len(graphs) == num_graphs
    assert smallest_shape(shapes, chunks_of([max_tokens]), [depth]).num_tokens == max_tokens
    if max_chunks > 1:
        pacer = PrefillPacer(graphs)
        pacer.observe(200, 1.0)
        pacer.observe(1000, 1.01)
        chunks = [
            Chunk(1, 0, 1 + depth, True, depth),
            *chunks_of([pacer.prefill_tokens(max_tokens, 1, depth)]),
        ]
        assert smallest_shape(shapes, chunks).num_tokens == max_tokens


def test_a_pipeline_stage_receives_each_token_where_its_graph_reads_it():
    plan = StepPlan(chunks_of([5, 1, 3]))
    starts = {slot: RequestStart(slot, [0] * 5, 5, 0, Sampling()) for slot in range(3)}
    step = QueuedStep(plan, starts, [GraphShape(16, 3, 4, 0)], DraftDepths(0, 0, False, 4))
    slots = torch.tensor(
        [[chunk.slot] for chunk in step.chunks for _ in range(chunk.num_tokens)], dtype=torch.int32
    )
    sent = []
    peers = SimpleNamespace(send=sent.append, recv=lambda tensor: tensor.copy_(sent.pop()))
    schema = [TensorSpec((1,), torch.int32)]
    receiver = StageReceiver(peers, schema, max_static_tokens=16, disabled_routes=(), device=slots.device)
    StageSender(peers, schema).send([slots], step.num_tokens)
    receiver.recv(step.num_tokens, step.shape.tokens)
    assert receiver.take(16)[0].flatten().tolist() == [1, -1, -1, *[0] * 5, *[2] * 3, *[-1] * 5]


def test_graphs_of_any_size_leave_their_outputs_in_the_same_buffers():
    shared = SharedOutputs(max_tokens=8)

    def hold(num_tokens):
        hidden, *sent = torch.rand(3, num_tokens, 2)
        held = shared.hold(ForwardOutput(None, DraftInput(None, {}, 0, hidden), sent))
        tensors = [held.draft_input.hidden, *held.for_next_stage]
        assert all(map(torch.equal, tensors, [hidden, *sent]))
        return [tensor.data_ptr() for tensor in tensors]

    assert hold(3) == hold(8)


def answers(worker):
    """Later prompts arrive while earlier ones decode."""
    engine, made = Engine(worker), []
    for lengths in ((21,), (3, 18), (9,)):
        prompts = (random.Random(length).choices(range(VOCABULARY), k=length) for length in lengths)
        made += [engine.submit(prompt, 6, logprobs=1 if len(prompt) < 9 else None) for prompt in prompts]
        engine.turn(), engine.turn()
    engine.finish()
    return [each.tokens for each in made]


def compare(folder, method):
    """The spare tokens outnumber the model's positions."""
    settings = {
        "speculation": method and {"method": method, "min_depth": 3},
        "dtype": "float32",
        "max_sequences": 6,
    }
    settings |= {"max_model_len": 32, "kv_cache": {"block_size": 16, "blocks": 200, "state_interval": 16}}
    padded = worker_for(folder, **settings)
    depth = padded.report.capacity.draft_depth
    shapes = [
        GraphShape(4 * (1 + depth), 4, 0, depth),
        GraphShape(40, 0, 4, depth),
        GraphShape(60, 5, 4, depth),
    ]
    padded.steps.graphs = Uncaptured(padded.model_runner, shapes)
    assert answers(padded) == answers(worker_for(folder, **settings))
    assert padded.steps.graphs.served == set(shapes)


@pytest.mark.slow
@pytest.mark.parametrize("method", [None, "MTP"])
@pytest.mark.parametrize("family", [*CONFIGS, "glm5_next", "deepseek_v3"])
def test_padding_changes_no_answer_of_a_sparse_family(family, method, tmp_path):
    sparse_model(family, tmp_path)
    compare(tmp_path, method)


@pytest.mark.parametrize("method", [None, "NGram"])
def test_padding_changes_no_answer_of_a_plain_decoder(method, tmp_path):
    compare(tiny_model("qwen3_moe", tmp_path), method)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", [*ALL_CONFIGS, "qwen3_moe", "kimi_linear"])
def test_a_graph_gives_the_bits_of_the_steps_that_it_holds(family, dtype, tmp_path):
    """Its branches run side by side, where a race would show."""
    sparse_model(family, tmp_path) if family in ALL_CONFIGS else tiny_model(family, tmp_path)
    cache = {"block_size": 16, "blocks": 200, "state_interval": 16}
    worker = worker_for(tmp_path, device="GPU", dtype=dtype, max_sequences=12, kv_cache=cache)
    graphed = answers(worker), worker.model_runner.logits[0].clone()
    worker.steps.graphs = Uncaptured(worker.model_runner, worker.steps.graphs.shapes)
    assert answers(worker) == graphed[0]
    assert torch.equal(worker.model_runner.logits[0], graphed[1])
    assert {bool(shape.num_prefills) for shape in worker.steps.graphs.served} == {False, True}
    assert worker.watch.kernels == []


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen4_exp_text", "deepseek_v4"])
def test_a_large_graph_gives_the_bits_of_its_steps_and_saves_states_that_resume(family, tmp_path):
    sparse_model(family, tmp_path, max_position_embeddings=4096)
    sizes = {"max_model_len": 4096, "max_batch_tokens": 2048, "max_sequences": 1}
    cache = {"block_size": 16, "blocks": 600, "state_interval": 496}
    drafts = {"method": "MTP", "depth": 2, "min_depth": 2}
    worker = worker_for(tmp_path, device="GPU", speculation=drafts, kv_cache=cache, **sizes)
    prompt = random.Random(0).choices(range(VOCABULARY), k=3500)

    def cold_and_cached():
        engine = Engine(worker)
        cold, cached = (engine.generate(prompt, 3, logprobs=2) for _ in range(2))
        assert cached.cached_tokens == 7 * 496
        return cold.logprobs, cached.logprobs

    graphed = cold_and_cached()
    worker.steps.graphs = Uncaptured(worker.model_runner, worker.steps.graphs.shapes)
    assert cold_and_cached() == graphed
    assert {2048, 1536} <= {shape.num_tokens for shape in worker.steps.graphs.served}
    assert worker.watch.kernels == []
