"""A tokenizer trained on nothing: one token for each word or mark."""

TOKENIZER = {
    "version": "1.0",
    "truncation": {"max_length": 8, "stride": 0, "strategy": "LongestFirst", "direction": "Right"},
    "padding": {"strategy": {"Fixed": 8}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "?"},
    "added_tokens": [],
    "pre_tokenizer": {"type": "Whitespace"},
    "model": {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"},
}
