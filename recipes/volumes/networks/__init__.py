"""The token-sparse segmenter: a pruning encoder, token completion and a UNETR decoder."""
