"""The names under which checkpoints hold the tensors of transformers' classes."""

from collections.abc import Collection

# The paths at which classes and their versions have had the decoder, each with that of the head.
DECODER_FORMS = {
    "model.language_model": "lm_head",
    "model.text_model": "lm_head",
    "language_model.model": "language_model.lm_head",
    "model.language_model.model": "model.language_model.lm_head",
    "model": "lm_head",
    "backbone": "lm_head",
}
# A name's end in the class, and in the checkpoints.
_RENAMED = {
    "block_sparse_moe.experts.gate_up_proj": "block_sparse_moe.input_linear.weight",
    "block_sparse_moe.experts.down_proj": "block_sparse_moe.output_linear.weight",
    "block_sparse_moe.router.weight": "block_sparse_moe.router.layer.weight",
    "self_attn.g_proj.weight": "self_attn.gate_proj.weight",
}


def saved_names(names: Collection[str], saved: Collection[str], decoder: str, head: str) -> dict[str, str]:
    """For each of the class's names, the one that it has if it was saved as a single tensor of floats."""
    forms = [(decoder, head), *DECODER_FORMS.items()]
    found = (form for form in forms if any(name.startswith(f"{form[0]}.layers.") for name in saved))
    saved_decoder, saved_head = next(found, forms[0])

    def saved_name(name: str) -> str:
        old, new = (head, saved_head) if name.startswith(f"{head}.") else (decoder, saved_decoder)
        name = new + name.removeprefix(old)
        renamed = (name.removesuffix(end) + other for end, other in _RENAMED.items() if name.endswith(end))
        return next(filter(saved.__contains__, renamed), name)

    return {name: saved_name(name) for name in names}


def expert_names(stack: str, count: int) -> list[list[str]]:
    """For each expert of a stack, the linear modules that held it, in the order of their outputs."""
    owner, _, name = stack.rpartition(".")
    modules = ("gate_proj", "up_proj") if name == "gate_up_proj" else (name,)
    return [[f"{owner}.{expert}.{module}" for module in modules] for expert in range(count)]
