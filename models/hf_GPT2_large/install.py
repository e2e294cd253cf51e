"""hf_GPT2_large has random weights and makes its own inputs, so it needs nothing installed."""
