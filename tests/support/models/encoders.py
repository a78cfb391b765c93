"""Tiny encoders of each family that runs unpadded, and checks of a server against transformers."""

import numpy as np
import torch
from transformers import AutoModel, AutoModelForSequenceClassification

from tests.tasks.tiny_models import PAD_ID, TEXTS, encoder_tokenizer, random_weights

# MPNet's pad token is always 1, and DistilBERT has its own names.
_SETTINGS = {
    "bert": {"hidden_act": "gelu_new"},
    "roberta": {"type_vocab_size": 2, "hidden_act": "relu"},
    "distilbert": {"hidden_dim": 64},
    "mpnet": {"pad_token_id": 1},
}


def save_encoder(folder, model_type, task, **settings):
    loader = AutoModelForSequenceClassification if task == "classify" else AutoModel
    sizes = {"embedding_size": 32} if model_type == "electra" else {}
    model = random_weights(loader, model_type, **sizes | _SETTINGS.get(model_type, {}) | settings)
    model.save_pretrained(folder)
    encoder_tokenizer().save_pretrained(folder)
    return model


def worst_distance(server, model, task, texts=TEXTS, **options):
    """Of one call's results from the model's for each input alone, relative to their lengths.

    A pad token within an input shifts RoBERTa's positions, and a pair has two token types.
    """
    tokenizer, with_pad = encoder_tokenizer(), [0, 40, PAD_ID, 41, 1]
    inputs = [*texts, with_pad, *([tuple(TEXTS[:2])] if task == "classify" else [])]
    if task == "classify":
        found = [each.scores for each in server.client.classify(inputs, **options).classifications]
    else:
        found = server.client.embed(inputs, **options).vectors
    distances = []
    for source, ours in zip(inputs, found, strict=True):
        texts = [source] if isinstance(source, str) else source
        encoded = {"input_ids": source} if source is with_pad else tokenizer(*texts)
        with torch.inference_mode():
            rows = model(**{name: torch.tensor([ids]) for name, ids in encoded.items()})[0][0].numpy()
        expected = rows if task == "classify" else rows.mean(axis=0)
        distances.append(np.linalg.norm(ours - expected) / max(1, np.linalg.norm(expected)))
    return max(distances)
