"""A value for every option, as keywords and as the request that they must become."""

from tokenwire.v1 import inference_pb2 as pb

SAMPLING = {
    "max_new_tokens": 9,
    "min_new_tokens": 2,
    "temperature": 0.5,
    "top_k": 40,
    "top_p": 0.9,
    "min_p": 0.05,
    "repetition_penalty": 1.1,
    "presence_penalty": -0.25,
    "frequency_penalty": 0.75,
    "seed": 2**63 - 1,
    "ignore_eos": True,
    "logit_bias": {3: -1.5, 4: 2},
    "stop": ("END", "\n"),
    "stop_token_ids": (5, 6),
    "max_reasoning_tokens": 0,
    "typical_p": 0.8,
    "no_repeat_ngram_size": 3,
    "num_beams": 4,
    "length_penalty": -0.5,
    "early_stopping": True,
}
OUTPUT = {
    "top_logprobs": 0,
    "prompt_logprobs": True,
    "echo_prompt": True,
    "skip_special_tokens": False,
    "separate_reasoning": False,
    "processed_logprobs": True,
}
LABELS = {"request_id": "r1", "cache_salt": "team", "adapter": "sql"}
PROMPT = {"max_prompt_tokens": 7, "prompt_only": True, "return_prompt_token_ids": True}
KEYWORDS = SAMPLING | OUTPUT | LABELS | PROMPT | {"truncation": "keep_end"}

REQUEST = pb.GenerateRequest(
    prompt="Hi",
    sampling=SAMPLING,
    output=OUTPUT,
    truncation=pb.TRUNCATION_KEEP_END,
    **LABELS,
    **PROMPT,
)

# A request has one constraint at most, and tools need a chat, so these are apart.
SCHEMA = {"type": "object", "properties": {"größe": {"type": "integer"}}}
SCHEMA_TEXT = '{"type": "object", "properties": {"größe": {"type": "integer"}}}'
CONSTRAINTS = {
    "json_schema": (SCHEMA, SCHEMA_TEXT),
    "regex": (r"\d+", r"\d+"),
    "choices": (["yes", "no"], {"values": ["yes", "no"]}),
    "lark_grammar": ('start: "é"\n', 'start: "é"\n'),
}
TOOL = {"name": "measure", "description": "Measures.", "parameters": SCHEMA, "strict": True}
TOOL_KEYWORDS = {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False}
TOOL_REQUEST = pb.GenerateRequest(
    chat={
        "messages": [{"role": pb.ROLE_USER, "content": "Hi"}],
        "tools": [
            pb.Tool(name="measure", description="Measures.", parameters_json_schema=SCHEMA_TEXT, strict=True)
        ],
        "tool_choice": {"mode": pb.TOOL_MODE_REQUIRED},
        "parallel_tool_calls": False,
    }
)
TEMPLATE_KEYWORDS = {
    "thinking": False,
    "reasoning_effort": "low",
    "chat_template_kwargs": {"größe": 3},
    "continue_final_message": True,
}
TEMPLATE_CHAT = pb.Chat(
    messages=[{"role": pb.ROLE_USER, "content": "Hi"}],
    thinking=False,
    reasoning_effort="low",
    template_kwargs_json='{"größe": 3}',
    continue_final_message=True,
)
NAMES = {*KEYWORDS, *CONSTRAINTS, *TOOL_KEYWORDS, *TEMPLATE_KEYWORDS}
CALL = {"id": "c1", "name": "measure", "arguments_json": '{"größe": 3}'}
