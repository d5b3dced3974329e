"""One set of operations (`ops`) and its three backends. Internal to kvtier."""
