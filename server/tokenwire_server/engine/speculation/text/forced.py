"""The token that a grammar forces, as a key of a schema or the tags of a tool call."""

import numpy as np
from numpy.typing import NDArray

from tokenwire_server.prompts.vocabulary import Vocabulary

_MOST_ALLOWED = 48  # with more, the grammar leaves a real choice


def forced_token(allowed: NDArray[np.bool_], vocabulary: Vocabulary) -> tuple[int, bool] | None:
    """The longest allowed token that agrees with all the others, as their prefix or their extension.

    It comes with whether it is the only one. If not, the model may split the forced text otherwise.
    """
    if np.count_nonzero(allowed) > _MOST_ALLOWED:
        return None
    pieces = {vocabulary.bytes_of(token_id): token_id for token_id in np.flatnonzero(allowed).tolist()}
    for piece in sorted(pieces, key=len, reverse=True):
        if all(piece.startswith(other) or other.startswith(piece) for other in pieces):
            return pieces[piece], len(pieces) == 1
    return None
