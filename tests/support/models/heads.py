"""Multi-token heads for tiny models: a plain reference from transformers' layers, saved as releases are."""

import copy

import torch
from safetensors.torch import save_file
from torch.nn.functional import cross_entropy

from tests.support.models.families import randomize
from tests.support.runners import plain_data
from tokenwire_server.models.families.mtp import describe_head
from tokenwire_server.models.weights.mtp import head_tensors, read_head
from tokenwire_server.models.weights.safetensors import saved_tensors

FILE = "mtp.safetensors"
_QWEN = {
    "join": "mtp.fc",
    "token_norm": "mtp.pre_fc_norm_embedding",
    "hidden_norm": "mtp.pre_fc_norm_hidden",
    "layer": "mtp.layers.0",
    "norm": "mtp.norm",
}
_GLM = {
    "join": "model.layers.2.eh_proj",
    "token_norm": "model.layers.2.enorm",
    "hidden_norm": "model.layers.2.hnorm",
    "layer": "model.layers.2",
    "norm": "model.layers.2.shared_head.norm",
}


class Head:
    """Random until it is trained. The model's last layer must have full attention."""

    @torch.no_grad()
    def __init__(self, model):
        self._model, self._decoder = model, (decoder := model.get_decoder())
        width, last = decoder.config.hidden_size, decoder.layers[-1]
        norms = {
            name: type(decoder.norm)(width, decoder.config.rms_norm_eps) for name in _QWEN if "norm" in name
        }
        layer = copy.deepcopy(last)
        if decoder.config.model_type == "qwen3_next":  # the head's layer has the number 0
            layer.mlp = copy.deepcopy(decoder.layers[0].mlp)
        self.parts = torch.nn.ModuleDict(
            {"join": torch.nn.Linear(2 * width, width, bias=False), "layer": layer, **norms}
        )
        for module in self.parts.modules():
            randomize(module, is_table=False)

    @torch.no_grad()
    def served_states(self, tokens):
        return self._decoder(input_ids=torch.tensor([tokens]), use_cache=False).last_hidden_state[0]

    def states(self, next_tokens, hidden):
        """The head's last hidden states. Each row takes a token's hidden state and the token after it."""
        parts, count = self.parts, len(next_tokens)
        embedded = self._decoder.embed_tokens(torch.tensor(next_tokens))
        rows = parts.join(torch.cat([parts.token_norm(embedded), parts.hidden_norm(hidden)], dim=1))[None]
        positions = torch.arange(count)[None]
        if "mrope_section" in self._decoder.config.rope_parameters:
            positions = positions.expand(3, 1, count)
        rope, mask = self._decoder.rotary_emb(rows, positions), torch.full((count, count), -torch.inf).triu(1)
        return parts.norm(parts.layer(rows, position_embeddings=rope, attention_mask=mask[None, None]))[0]

    def logits(self, tokens, drafted=()):
        """Row i is for token i + 2. A drafted token comes with the head's own last hidden state."""
        next_tokens, hidden = tokens[1:], self.served_states(tokens[:-1])
        for token_id in drafted:
            hidden = torch.cat([hidden, self.states(next_tokens, hidden)[-1:]])
            next_tokens = [*next_tokens, token_id]
        return self._model.lm_head(self.states(next_tokens, hidden))

    def learn(self, tokens, steps=40):
        """Learn one text by heart, from the served model's hidden states and from its own."""
        optimizer = torch.optim.Adam(self.parts.requires_grad_().parameters(), 0.003)
        served = self.served_states(tokens[:-2])
        for _ in range(steps):
            first = self.states(tokens[1:-1], served)
            second = self.states(tokens[1:-1], torch.cat([served[:1], first[:-1].detach()]))
            optimizer.zero_grad()
            cross_entropy(
                self._model.lm_head(torch.cat([first, second])), torch.tensor(2 * tokens[2:])
            ).backward()
            optimizer.step()

    def tensors(self):
        """By their released names. GLM's experts are saved one by one."""
        is_glm, saved = self._decoder.config.model_type == "glm4_moe", {}
        for name, tensor in self.parts.state_dict().items():
            part, _, rest = name.partition(".")
            name = f"{(_GLM if is_glm else _QWEN)[part]}.{rest}"
            if is_glm and tensor.ndim == 3:
                owner, _, stack = name.rpartition(".")
                modules = ("gate_proj", "up_proj") if stack == "gate_up_proj" else (stack,)
                for expert, matrix in enumerate(tensor):
                    for module, rows in zip(modules, matrix.chunk(len(modules)), strict=True):
                        saved[f"{owner}.{expert}.{module}.weight"] = rows.clone()
            else:
                saved[name] = tensor
        return saved

    def save(self, folder):
        save_file(self.tensors(), folder / FILE)

    def plain_data(self, folder):
        """The spec and the weights that the server reads from the saved head."""
        head = describe_head(self._model.config, plain_data(self._model)[0], self._model.dtype)
        tensors = head_tensors(head, saved_tensors([folder / FILE]))
        return head.spec, read_head(head, tensors, self._model.dtype, self._model.device)
