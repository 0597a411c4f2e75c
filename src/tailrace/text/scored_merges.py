"""SentencePiece's scores, turned into the ranked merges that the tokenizers library runs."""

from collections.abc import Mapping, Sequence


def merges_from_scores(ids: Mapping[str, int], scores: Sequence[float]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the best-scoring piece, the leftmost if tied.

    Merges cannot tie. The longest left half goes first, so that a run of spaces grows from its left.
    """
    merges = [
        (-scores[token_id], -cut, token_id, piece[:cut], piece[cut:])
        for piece, token_id in ids.items()
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    if len({merge[0] for merge in merges}) == 1:
        merges = [(_rank_without_score(merge[3] + merge[4], merge[2]), *merge[1:]) for merge in merges]
    return [(left, right) for *_, left, right in sorted(merges)]


def _rank_without_score(piece: str, token_id: int) -> float:
    """A file converted without tokenizer.model has one score for all. Ids run in the lost scores' order,
    except that runs of spaces came last."""
    return token_id if piece.strip("▁") else float("inf")
