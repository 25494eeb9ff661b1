"""Constants of `csrc` that the host side of several families needs."""

PANEL_TOKENS = 8
"""`kPanelTokens`: the tokens that one `mma.sync` covers."""
FP8_TABLE_BYTES = 4096
"""`kFp8TableBytes`: the table in smem that turns codes into e4m3."""
