"""hf_Qwen3_embedding has random weights and makes its own inputs, so it needs nothing installed."""
