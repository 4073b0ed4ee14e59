"""Counting the tokens of one row group, exactly or from a sample drawn in proportion to length."""

import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.arrow.schemas import describe, quoted
from shardmill.arrow.selecting import take_rows
from shardmill.arrow.values import as_array, lengths
from shardmill.errors import DataError, SpecError
from shardmill.metadata.manifest import TokenCount
from shardmill.spec import Tokens

Counter = Callable[[pa.Array], NDArray[np.int64]]
_DRAWS = 2000  # from each row group, when a spec asks for tokens
_BATCH_BYTES = 4_000_000


@cache
def load_counter(name: str) -> Counter:
    """The tokens in each text by a `tokenizer.json` or a Hub model's: no padding, truncation or special tokens."""
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise SpecError("counting tokens needs the `tokenizers` package: install shardmill's `tokens` extra.") from None
    file = _tokenizer_file(name)
    try:
        settings = json.loads(file.read_bytes()) | {"padding": None, "truncation": None}
        tokenizer = Tokenizer.from_str(json.dumps(settings))
        # Version 1.0 encodes only once it is compiled. transformers still needs 0.23, which has no such step.
        compiled: Any = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:
        raise SpecError(f"{file} is not a tokenizer.json: {error}") from None

    def count(texts: pa.Array) -> NDArray[np.int64]:
        counts: list[int] = []
        cuts = np.flatnonzero(np.diff(np.cumsum(lengths(texts) + 100) // _BATCH_BYTES)) + 1
        for start, stop in zip([0, *cuts], [*cuts, len(texts)], strict=True):
            counts += map(len, compiled.encode_batch(texts[start:stop].to_pylist(), add_special_tokens=False))
        return np.array(counts, dtype=np.int64)

    return count


def _tokenizer_file(name: str) -> Path:
    from huggingface_hub import errors, hf_hub_download

    if Path(name).exists() or name.endswith(".json"):
        file = Path(name, "tokenizer.json") if Path(name).is_dir() else Path(name)
        if not file.is_file():
            raise SpecError(f"tokenizer {file}: no such file.")
        return file
    try:
        return Path(hf_hub_download(name, "tokenizer.json"))
    except errors.GatedRepoError:
        raise SpecError(
            f"tokenizer {name} is gated. Accept its terms on the Hub and set HF_TOKEN to a token of that account."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise SpecError(
            f"tokenizer {name} is neither a file nor a model on the Hub. If it is private, set HF_TOKEN."
        ) from None
    except (errors.EntryNotFoundError, OSError) as error:
        raise SpecError(f"tokenizer {name}: its tokenizer.json could not be fetched from the Hub: {error}") from None


def check_text_column(schema: pa.Schema, column: str) -> None:
    kinds = (pa.string(), pa.large_string(), pa.null())
    if column not in schema.names or schema.field(column).type not in kinds:
        found = f"is {describe(schema.field(column).type)}" if column in schema.names else "does not exist"
        texts = ", ".join(quoted(field.name) for field in schema if field.type in kinds) or "none"
        raise DataError(f"tokens are counted in a text column, but {quoted(column)} {found}. Text columns: {texts}.")


class TokenSample:
    """What has been counted so far in one row group.

    A text is drawn with a chance in proportion to its bytes, so the mean of tokens per byte over the draws, times the
    group's bytes, is an unbiased estimate whose variance owes nothing to the spread of lengths.
    """

    def __init__(self, counter: Counter, random: "np.random.Generator") -> None:
        self._counter, self._random = counter, random
        self._counted: dict[int, int] = {}
        self._rates = np.zeros(0)
        self.bytes = self.draws = 0
        self.tokens = self.variance = 0.0

    @property
    def rows(self) -> int:
        return len(self._counted)

    def draw(self, texts: pa.Array, draws: int) -> None:
        """Bring the number of draws up to `draws`, or count all the texts if they are no more than that."""
        texts = texts.cast(pa.large_string())
        sizes = lengths(texts)
        self.bytes, self.draws = int(sizes.sum()), draws
        if exact := np.count_nonzero(sizes) <= draws:
            rows = np.flatnonzero(sizes)
        else:
            rows = self._random.choice(len(sizes), max(0, draws - len(self._rates)), p=sizes / self.bytes)
        if new := sorted(set(rows.tolist()) - self._counted.keys()):
            self._counted.update(zip(new, self._counter(take_rows(texts, new)).tolist(), strict=True))
        if exact:
            self.tokens, self.variance = float(sum(self._counted.values())), 0.0
            return
        self._rates = np.append(self._rates, np.array([self._counted[row] for row in rows.tolist()]) / sizes[rows])
        self.tokens = float(self._rates.mean() * self.bytes)
        self.variance = float(self._rates.var(ddof=1) / len(self._rates) * self.bytes**2)


def estimate_tokens(table: pa.Table, settings: Tokens) -> TokenCount:
    check_text_column(table.schema, settings.column)
    sample = TokenSample(load_counter(settings.tokenizer), np.random.default_rng(len(table)))
    sample.draw(as_array(table[settings.column]), _DRAWS)
    name = Path(settings.tokenizer).name if Path(settings.tokenizer).exists() else settings.tokenizer
    return TokenCount(
        tokenizer=name, column=settings.column, count=round(sample.tokens), variance=round(sample.variance)
    )
