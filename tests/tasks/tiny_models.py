"""Tiny classifiers and embedders, and what transformers and peft make of an input."""

import peft
import torch
from tokenizers import processors
from transformers import AutoConfig, AutoModelForSequenceClassification

from tests.support.models.checkpoints import CONTEXT
from tests.support.models.tokenizers import BOS, EOS, byte_level

TEXTS = ["Good.", "The keeper wound the clock and fed the gulls.", "Où est ma commande ? 📦", "word " * 35]
PAD_ID = 2


def encoder_tokenizer():
    """Like BERT's, with a segment for each text of a pair."""
    tokenizer = byte_level(chat_template=None)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{BOS} $A {EOS}", pair=f"{BOS} $A {EOS} $B:1 {EOS}:1", special_tokens=[(BOS, 0), (EOS, 1)]
    )
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(PAD_ID)
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = [
        "input_ids",
        "token_type_ids",
        "attention_mask",
    ]
    return tokenizer


def random_weights(loader, model_type, **settings):
    torch.manual_seed(0)
    shape = {"vocab_size": 260, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 2, "max_position_embeddings": CONTEXT, "pad_token_id": PAD_ID}
    config = AutoConfig.for_model(model_type, **shape | settings)
    model = loader.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.add_(0.15 * torch.randn_like(parameter))
    return model


def save_classifier_lora(folder, base, seed, labels=3, **settings):
    """A LoRA with a new head, on a base that has none or another. Returns the model as peft has it."""
    torch.manual_seed(seed)
    model = AutoModelForSequenceClassification.from_pretrained(
        base, num_labels=labels, attn_implementation="eager", **settings
    )
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=4, target_modules="all-linear"))
    with torch.no_grad():
        for parameter in filter(lambda each: each.requires_grad, model.parameters()):
            parameter.normal_(std=0.15)
    model.save_pretrained(folder)
    return model.eval()


def scores_of(model, inputs):
    with torch.inference_mode():
        return model(**{name: torch.tensor([ids]) for name, ids in inputs.items()}).logits[0].tolist()
