"""Settings, baselines and tokens, as operators write them."""
