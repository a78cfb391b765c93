"""HTTP reaches the model only through the service's request types, so each of their fields needs gRPC's."""

from dataclasses import fields

import pytest

from tokenwire.v1 import inference_pb2 as pb
from tokenwire_server.api.conversation import Chat, Message, Tool
from tokenwire_server.api.prefill import PoolRequest, ScoreRequest
from tokenwire_server.api.request import Output, RawRequest, Sampling


@pytest.mark.parametrize(
    ("ours", "messages", "not_the_callers"),
    [
        (RawRequest, [pb.GenerateRequest], {"envelope", "options", "api_defaults", "streamed"}),
        (Sampling, [pb.SamplingParams], set()),
        (Output, [pb.OutputOptions], {"strip"}),
        (Chat, [pb.Chat], {"configured_variables", "is_finished"}),
        (Message, [pb.Message], {"tool_name"}),
        (Tool, [pb.Tool], set()),
        (ScoreRequest, [pb.ScoreRequest], {"envelope"}),
        (PoolRequest, [pb.ClassifyRequest, pb.EmbedRequest], {"envelope"}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_each_field_of_a_request_is_in_the_proto(ours, messages, not_the_callers):
    typed = {field.name for kind in messages for field in [*kind.DESCRIPTOR.fields, *kind.DESCRIPTOR.oneofs]}
    assert {field.name for field in fields(ours)} - typed <= not_the_callers
